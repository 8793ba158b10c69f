"""The model file: weights, config and class names in one safetensors file, which runs no code.

Its metadata has one entry, `aerodet`, a JSON object with `format_version`, `classes` and `config`
(dotted keys). Weights are the tensors named `model/...`. A checkpoint is a model file that also
has `training` in that object, and tensors named `optimizer/...` and perhaps `average/...`. The best
model of a run has its step and score as `training`. `checksums`, which older files lack, has the
CRC-32 of each group's tensors, in the order of their names.

A `.pth` checkpoint opens as a model file too: see `aerodet.engine.pth`.
"""

import json
import os
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from detectron2.config import CfgNode
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor, nn

from aerodet.config import defaults, flatten
from aerodet.engine import pth
from aerodet.errors import AerodetError
from aerodet.files import replacing
from aerodet.modeling.layers import ClassLayer
from aerodet.outputs import writing
from aerodet.scenes.bands import channel_count

FORMAT_VERSION = 1

# These describe one machine or one run, or follow from the rest.
_LOCAL_KEYS = (
    "CUDNN_BENCHMARK",
    "MODEL.COMPILE",
    "MODEL.DEVICE",
    "MODEL.FAST_PATH",
    "MODEL.PRECISION",
    "MODEL.WEIGHTS",
    "MODEL.TIMM.WEIGHTS",
    "MODEL.ROI_HEADS.NUM_CLASSES",
    "MODEL.RETINANET.NUM_CLASSES",
    "INPUT.MIN_SIZE_TEST",
    "DATASETS.",
    "DATALOADER.NUM_WORKERS",
    "OUTPUT_DIR",
    "SOLVER.CHECKPOINT_PERIOD",
    "SOLVER.IMS_PER_PASS",
    "TEST.BATCH",
    "TEST.EVAL_PERIOD",
    "TEST.PROTOCOL",
)
# The layers of Detectron2's own detectors whose size depends on the number of classes.
_STOCK_LAYERS = ".cls_score", "box_predictor.bbox_pred"
_HEADING_HEAD = "heading_head."


def stored_config(cfg: CfgNode) -> dict[str, Any]:
    """Return the keys that a model file keeps, as JSON gives them back.

    Keys of Detectron2 that neither aerodet nor the user changed are left out: its builds differ in
    which of them exist.
    """
    stock, ours = defaults()
    kept = {
        key: value
        for key, value in flatten(cfg)
        if not key.startswith(_LOCAL_KEYS)
        and not (key in stock and stock[key] == ours[key] == value)
    }
    return json.loads(json.dumps(kept))


def with_defaults(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Fill in the keys that `stored_config` left out or did not know, to compare two configs."""
    stock = {key: value for key, value in defaults()[1].items() if not key.startswith(_LOCAL_KEYS)}
    return json.loads(json.dumps(stock)) | dict(stored)


def save_model(
    path: Path,
    model: nn.Module,
    cfg: CfgNode,
    classes: Sequence[str],
    training: Mapping[str, Any] | None = None,
    state: Mapping[str, Mapping[str, Tensor]] | None = None,
) -> None:
    """Write a model file or, with `training` and more groups of tensors, a checkpoint."""
    groups = {"model": model.state_dict(), **(state or {})}
    tensors = {f"{group}/{k}": v for group, members in groups.items() for k, v in members.items()}
    for name, value in tensors.items():
        if not value.isfinite().all():
            raise AerodetError(f"{path} was not written, because {name} is not finite.")
    header = _header(cfg, classes) | ({"training": training} if training else {})
    tensors = {name: value.detach().cpu().contiguous() for name, value in tensors.items()}
    header["checksums"] = {
        group: _checksum({name: tensors[f"{group}/{name}"] for name in members})
        for group, members in groups.items()
    }
    with replacing(path) as partial:
        partial.touch()
        mode = partial.stat().st_mode  # safetensors would make the file private to its owner
        try:
            save_file(tensors, partial, {"aerodet": json.dumps(header)})
        except SafetensorError as error:
            raise AerodetError(f"{path} could not be written: {error}") from None
        partial.chmod(mode)
        with partial.open("rb+") as written:  # or a power cut could leave it in place, but empty
            os.fsync(written.fileno())


def export_pth(
    path: Path, model: nn.Module, cfg: CfgNode, classes: Sequence[str], *, overwrite: bool = False
) -> None:
    """Write a checkpoint for Detectron2's `DetectionCheckpointer`, which aerodet can open too."""
    weights = {name: value.cpu().contiguous() for name, value in model.state_dict().items()}
    header = _header(cfg, classes) | {"checksums": {"model": _checksum(weights)}}
    with writing(path, overwrite=overwrite) as partial, partial.open("wb") as file:
        torch.save({"model": weights, "aerodet": json.dumps(header)}, file)


def _header(cfg: CfgNode, classes: Sequence[str]) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "classes": list(classes),
        "config": stored_config(cfg),
    }


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    crc = 0
    for name in sorted(tensors):
        crc = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, crc)
    return crc


def _ends_in_zeros(path: Path, fraction: float) -> bool:
    """Whether the last `fraction` of a file is zeros, as after an interrupted download."""
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(max(0, size - max(1 << 16, round(fraction * size))))
        return not any(block.strip(b"\0") for block in iter(lambda: file.read(1 << 20), b""))


def _fit_stem(weights: dict[str, Tensor], expected: Mapping[str, Tensor], channels: int) -> None:
    """For a model with more or fewer bands, add inputs with weights of 0, or drop the last."""
    for name, value in expected.items():
        if value.ndim == 4 and name in weights and weights[name].shape[1:2] == (channels,):
            weights[name] = nn.functional.pad(
                weights[name], (0,) * 5 + (value.shape[1] - channels,)
            )
            return


def _in_run_folder(folder: Path) -> Path:
    model, best = folder / "model.safetensors", folder / "model_best.safetensors"
    if not model.exists() and (folder / "config.yaml").exists():
        trial = f" To try its best model so far, without thresholds, give {best}."
        raise AerodetError(
            f"{folder}: its training has not finished, so it has no {model.name}. If it was "
            "stopped, run the same `aerodet train` command with --resume." + trial * best.exists()
        )
    return model


@dataclass(frozen=True)
class ModelFile:
    """The header of a model file. The tensors are read when they are asked for.

    Detectron2's own `.pth` checkpoints have empty `classes` and `config`.
    """

    path: Path
    classes: list[str]
    config: dict[str, Any]
    training: dict[str, Any] | None
    checksums: dict[str, int] = field(default_factory=dict)

    @classmethod
    def open(cls, path: Path) -> "ModelFile":
        """Open a model file, or the one in a training run's folder."""
        path = _in_run_folder(path) if path.is_dir() else path
        if path.suffix.lower() == ".pkl":
            raise AerodetError(
                f"{path.name} is a pickle, which could run code, so it is not loaded. For ImageNet "
                "weights, set MODEL.WEIGHTS '' and MODEL.BACKBONE.NAME build_timm_fpn_backbone. Or "
                "load it with Detectron2's DetectionCheckpointer, and save it as a .pth."
            )
        if not path.is_file():
            raise AerodetError(f"{path}: no such model file.")
        try:
            if path.suffix.lower() != pth.SUFFIX:
                with safe_open(path, "pt") as file:
                    header = json.loads((file.metadata() or {})["aerodet"])
            elif text := pth.read_pth(path)[1]:
                header = json.loads(text)
            else:
                return cls(path, [], {}, None)
            if header["format_version"] > FORMAT_VERSION:
                raise AerodetError(
                    f"{path} has format version {header['format_version']}, but this aerodet reads "
                    f"up to {FORMAT_VERSION}. Upgrade aerodet."
                )
            classes, config = list(header["classes"]), dict(header["config"])
            return cls(
                path, classes, config, header.get("training"), dict(header.get("checksums", {}))
            )
        except (SafetensorError, KeyError, TypeError, ValueError):
            raise AerodetError(
                f"{path} is not an aerodet model file, or is damaged. Training writes one as "
                "model.safetensors. A backbone's weights go in MODEL.TIMM.WEIGHTS."
            ) from None

    @property
    def state(self) -> dict[str, Any]:
        """A checkpoint's `Trainer.state`."""
        return (self.training or {}).get("state", {})

    def tensors(self, group: str) -> dict[str, Tensor]:
        """Return the tensors of `model`, `optimizer` or `average`."""
        if is_pth := self.path.suffix.lower() == pth.SUFFIX:
            tensors = pth.read_pth(self.path)[0]
        else:
            with safe_open(self.path, "pt") as file:
                names = [n for n in file.keys() if n.startswith(f"{group}/")]  # noqa: SIM118
                tensors = {name.partition("/")[2]: file.get_tensor(name) for name in names}
        if self.checksums:
            damaged = _checksum(tensors) != self.checksums.get(group, 0)
        else:  # an optimiser's state, which comes last, may hold many true zeros
            damaged = not is_pth and _ends_in_zeros(self.path, 0.25 if self.training else 0.01)
        if damaged:
            raise AerodetError(
                f"{self.path} is damaged: its weights are not those that were saved. Copy or "
                "download it again."
            )
        return tensors

    def load_into(
        self, model: nn.Module, rows: Mapping[int, int] | None = None, fine_tuning: bool = False
    ) -> list[str]:
        """Load the weights, all of which must fit, and return the class layers that were reset.

        For a model of other classes, `rows` maps its numbers of the classes that this file knows
        to the file's. The other classes keep their initial values. If the file names no classes,
        `rows` is empty: a class layer is then kept whole if it fits, and otherwise reinitialised.
        With `fine_tuning`, the file or the model may lack the other's heading head.
        """
        weights, expected = self.tensors("model"), model.state_dict()
        # A frozen norm counts no batches, and either kind of norm can take the other's weights.
        for name in [
            n for n in expected.keys() ^ weights.keys() if n.endswith(".num_batches_tracked")
        ]:
            if weights.pop(name, None) is None:
                weights[name] = expected[name]
        _fit_stem(weights, expected, channel_count(self.config.get("INPUT.BANDS", ())))
        if fine_tuning:
            weights = {n: v for n, v in expected.items() if n.startswith(_HEADING_HEAD)} | {
                n: v for n, v in weights.items() if n in expected or not n.startswith(_HEADING_HEAD)
            }
        layers = [name for name, part in model.named_modules() if isinstance(part, ClassLayer)]
        if rows is not None and not self.classes:
            layers += [name for name, _ in model.named_modules() if name.endswith(_STOCK_LAYERS)]
            misfits = {
                n for n in expected.keys() & weights.keys() if expected[n].shape != weights[n].shape
            }
            layers = [name for name in layers if f"{name}.weight" in misfits]
        elif rows is not None and not layers:
            raise AerodetError(
                f"{self.path} has the classes {', '.join(self.classes)}, and "
                f"{type(model).__name__} cannot be fine-tuned on others."
            )
        reset = [] if rows is None else layers
        for name in expected.keys() & weights.keys():
            if rows is not None and name.rpartition(".")[0] in reset:
                learnt, weights[name] = weights[name], expected[name].cpu().clone()
                if learnt.shape[1:] == expected[name].shape[1:]:
                    weights[name][list(rows)] = learnt[list(rows.values())]
        faults = [f"{name} is missing" for name in expected if name not in weights]
        faults += [f"{name} is not in the model" for name in weights if name not in expected]
        faults += [
            f"{name} is {tuple(weights[name].shape)} but should be {tuple(value.shape)}"
            for name, value in expected.items()
            if name in weights and weights[name].shape != value.shape
        ]
        if faults:
            more = f", and {len(faults) - 1} more tensors differ" if len(faults) > 1 else ""
            hint = "" if self.config else " A backbone's weights go in MODEL.TIMM.WEIGHTS."
            raise AerodetError(
                f"{self.path} holds another model than the config describes: {faults[0]}{more}."
                + hint
            )
        model.load_state_dict(weights)
        return reset
