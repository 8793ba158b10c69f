"""The rules that a score is computed by, each set under its name."""

from dataclasses import dataclass, replace

from aerodet.errors import AerodetError


@dataclass(frozen=True)
class Protocol:
    """A set of scoring rules. It can be used with any classes.

    Attributes:
        eleven_point: AP is the mean precision at 11 recalls, not the area under the curve.
        strict: a match needs an IoU above the threshold; otherwise equal is enough.
        ignore_difficult: difficult objects are neither wanted nor held against a detector.
        fit_rectangles: labels are replaced by their minimum-area rectangles.
        count_empty_classes: a class without objects scores 0; otherwise it is left out.
        merge: how tiles must be merged, or None to leave that to the model's config.
    """

    name: str
    eleven_point: bool = False
    strict: bool = True
    ignore_difficult: bool = True
    fit_rectangles: bool = False
    count_empty_classes: bool = False
    merge: str | None = None

    @property
    def ap_rule(self) -> str:
        return "11-point" if self.eleven_point else "area under the curve"


_DOTA = Protocol("dota-v1.0", eleven_point=True, count_empty_classes=True, merge="nms")
PROTOCOLS = {
    protocol.name: protocol
    for protocol in (
        Protocol("default"),
        _DOTA,
        replace(_DOTA, name="dota-v1.5", ignore_difficult=False),
        Protocol(
            "dior-r", eleven_point=True, strict=False, ignore_difficult=False, fit_rectangles=True
        ),
    )
}


def get_protocol(name: str) -> Protocol:
    if name.lower() not in PROTOCOLS:
        raise AerodetError(f"Unknown protocol '{name}'. Choose from: {', '.join(PROTOCOLS)}.")
    return PROTOCOLS[name.lower()]
