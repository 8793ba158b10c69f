"""Evaluation protocols: the rules that metrics are computed by, by name."""

from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

from aerodet.errors import AerodetError


class SizeBand(NamedTuple):
    """The objects whose size, the square root of their area in pixels, lies in a range."""

    name: str
    low: float
    high: float


@dataclass(frozen=True)
class Protocol:
    """A set of scoring rules. It can be used with any classes.

    Attributes:
        recall_levels: AP is the mean precision at this many recalls, or if 0 the curve's area.
        coco: COCO's rules in place of DOTA's. A detection whose best object is taken gets the next
            best, difficult objects are crowds, size bands include both ends, and mAP is the mean
            over the IoUs 0.50 to 0.95.
        strict: a match needs an IoU above the threshold; otherwise equal is enough.
        ignore_difficult: difficult objects and the detections on them do not count.
        fit_rectangles: labels are replaced by their minimum-area rectangles.
        count_empty_classes: a class without objects scores 0; otherwise it is left out.
        dota_server: horizontal boxes follow Task 2, and a split without labels gives a submission.
        merge: how tiles must be merged, or None to leave that to the model's config.
        caps: the detections per image and class that recall is given at. The last holds for AP.
        sizes: the bands that AP is also given for.
        olrp: the optimal localisation-recall-precision error is given too.
    """

    name: str
    recall_levels: int = 0
    coco: bool = False
    strict: bool = True
    ignore_difficult: bool = True
    fit_rectangles: bool = False
    count_empty_classes: bool = False
    dota_server: bool = False
    merge: str | None = None
    caps: tuple[int, ...] = ()
    sizes: tuple[SizeBand, ...] = ()
    olrp: bool = False

    @property
    def ap_rule(self) -> str:
        return f"{self.recall_levels}-point" if self.recall_levels else "area under the curve"

    @property
    def cap(self) -> int | None:
        """The most detections per image and class that count, if there is a limit."""
        return self.caps[-1] if self.caps else None


_TINY = (SizeBand("verytiny", 0, 8), SizeBand("tiny", 8, 16), SizeBand("small", 16, 32))
_BIG = (SizeBand("medium", 32, 96), SizeBand("large", 96, inf))
_DOTA = Protocol("dota-v1.0", 11, count_empty_classes=True, dota_server=True, merge="nms")
_COCO = Protocol(
    "coco", 101, coco=True, strict=False, caps=(1, 10, 100), sizes=(SizeBand("small", 0, 32), *_BIG)
)
PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        Protocol("default", sizes=_TINY + _BIG),
        _DOTA,
        replace(_DOTA, name="dota-v1.5", ignore_difficult=False),
        replace(_DOTA, name="dota-v2.0", ignore_difficult=False),
        Protocol("dior-r", 11, strict=False, ignore_difficult=False, fit_rectangles=True),
        _COCO,
        replace(
            _COCO,
            name="ai-tod",
            caps=(1, 100, 1500),
            sizes=(*_TINY, SizeBand("medium", 32, inf)),
            olrp=True,
        ),
    )
}


def get_protocol(name: str) -> Protocol:
    if name.lower() not in PROTOCOLS:
        raise AerodetError(f"Unknown protocol '{name}'. Choose from: {', '.join(PROTOCOLS)}.")
    return PROTOCOLS[name.lower()]
