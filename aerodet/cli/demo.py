"""`aerodet demo`."""

from pathlib import Path

import click

from aerodet.cli import options
from aerodet.cli.console import progress

_TRAIN_SCENES, _VAL_SCENES = 160, 16


@click.command()
@click.argument("overrides", nargs=-1, metavar="[KEY VALUE ...]")
@click.option("--out", type=options.FOLDER, required=True, help="The folder for all outputs.")
@options.model
@options.overwrite
@options.device
@options.batch
def demo(
    overrides: tuple[str, ...],
    out: Path,
    model: str | None,
    overwrite: bool,
    device: str | None,
    batch: int | None,
) -> None:
    """Generate scenes, train from random weights, score on unseen scenes and draw one.

    Nothing is downloaded. The default model, igoformer-tiny, takes a few minutes on a CPU.
    """
    from aerodet import api
    from aerodet.config import CONFIGS, merge_file
    from aerodet.data.generated import write_scenes
    from aerodet.engine.run_folder import RunFolder
    from aerodet.formats import dota
    from aerodet.outputs import check_output

    cfg = api.get_config(model or "igoformer-tiny")
    merge_file(cfg, CONFIGS / "demo.yaml")
    run, scenes = RunFolder(out), out / "demo_scenes"
    check_output(out / "demo.png", overwrite=overwrite)
    run.starting_point(resume=False, overwrite=overwrite)
    click.echo(f"Generating {_TRAIN_SCENES} + {_VAL_SCENES} labelled scenes in {scenes}")
    write_scenes(scenes / "train", _TRAIN_SCENES, seed=1)
    write_scenes(scenes / "val", _VAL_SCENES, seed=3)

    given = [*options.settings(MODEL__DEVICE=device, SOLVER__IMS_PER_BATCH=batch), *overrides]
    with progress() as show:
        click.echo(api.train(scenes, out, cfg, overwrite=True, overrides=given, progress=show))

    predictor, scene = api.load(run.model, device), dota.read_split(scenes / "val").images[0]
    predictor.predict(scene.path, 0.5).save(out / "demo.png", overwrite=overwrite)
    click.echo(f"Saved {run.model}, and its detections in an unseen scene as {out / 'demo.png'}")
