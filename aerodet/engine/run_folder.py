"""The folder of a training run: what is in it, and whether training may write there."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from detectron2.config import CfgNode
from filelock import FileLock, Timeout

from aerodet.checksums import is_unchanged
from aerodet.engine.model_file import ModelFile, stored_config, with_defaults
from aerodet.errors import AerodetError
from aerodet.outputs import AnyPath, check_output, write_output


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.model = path / "model.safetensors"
        self.checkpoint = path / "checkpoint.safetensors"
        self.best = path / "model_best.safetensors"
        self.config = path / "config.yaml"
        self.metrics = path / "metrics.json"
        self.curve = path / "validation.png"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other runs out of the folder until the block ends or the process is killed."""
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / ".lock").acquire(blocking=False)
        except Timeout:
            raise AerodetError(
                f"{self.path}: another run is training there. Choose another folder."
            ) from None
        with lock:
            yield

    def results(self, dataset: str) -> Path:
        """Return the folder for a test set's detections and score."""
        return self.path / "inference" / re.sub(r"[^\w.-]+", "_", dataset)

    def starting_point(self, *, resume: bool, overwrite: bool) -> ModelFile | None:
        """Return the checkpoint to continue from, or None. Only `overwrite` replaces a run."""
        if self.checkpoint.exists():
            if resume:
                return ModelFile.open(self.checkpoint)
            if not overwrite:
                raise AerodetError(
                    f"{self.path} holds an unfinished run. Continue it with --resume, replace it "
                    "with --overwrite, or choose another folder."
                )
        elif self.model.exists() and not overwrite:
            raise AerodetError(
                f"{self.path} holds a finished run. Replace it with --overwrite, or choose "
                "another folder."
            )
        check_output(self.config, overwrite=overwrite or self._holds_a_model())
        if not is_unchanged(self.config) and not self._holds_a_model():
            for path in self.metrics, self.best, self.curve:
                check_output(path, overwrite=overwrite)
        return None

    def protect_inputs(self, inputs: Sequence[AnyPath | None]) -> None:
        """Refuse to start a run that would replace one of its own inputs."""
        for path in self.checkpoint, self.config, *map(_previous, (self.model, self.best)):
            check_output(path, [i for i in inputs if i and Path(i).is_file()], overwrite=True)

    def _holds_a_model(self) -> bool:
        return self.model.exists() or self.checkpoint.exists()

    def check_same_run(
        self, checkpoint: ModelFile, cfg: CfgNode, classes: Sequence[str], tiles: int
    ) -> None:
        """Refuse to continue a run under other settings or on other data."""
        then = with_defaults(checkpoint.config) | {
            "the classes": checkpoint.classes,
            "the number of tiles": (checkpoint.training or {}).get("tiles"),
        }
        now = with_defaults(stored_config(cfg)) | {
            "the classes": list(classes),
            "the number of tiles": tiles,
        }
        changes = [
            f"{key} was {then[key]} and is now {now[key]}"
            for key in then
            if key in now
            and key not in ("RECIPE", "PLAN", "TEST.PROVENANCE")
            and then[key] != now[key]
        ]
        if changes:
            raise AerodetError(
                f"{self.path} cannot be resumed: {'; '.join(changes)}. The config that it began "
                f"with is {self.config}."
            )

    def best_score(self) -> float:
        """Return the best score so far, which is stored in the best model's file."""
        training = ModelFile.open(self.best).training if self.best.exists() else None
        return (training or {}).get("score", -1)

    def begin(self, cfg: CfgNode, *, fresh: bool) -> None:
        """Write the config. A fresh run drops an earlier one's logs, which would mix with its own.

        Earlier model files are renamed, so that they cannot be mistaken for this run's.
        """
        if fresh:
            stale = "events.out.tfevents.*", "inference/*/Task[12]_*.txt", "inference/*/score.json"
            ours = self._holds_a_model() or is_unchanged(self.config)
            results = [path for name in stale if ours for path in self.path.glob(name)]
            for model in filter(Path.exists, (self.model, self.best)):
                model.replace(_previous(model))
            for path in (self.checkpoint, self.metrics, self.curve, *results):
                path.unlink(missing_ok=True)
        if fresh or not self.config.exists():
            write_output(self.config, cfg.dump(), overwrite=True)


def _previous(model: Path) -> Path:
    return model.with_stem(f"{model.stem}_previous")
