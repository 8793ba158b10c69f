"""`aerodet score`."""

from pathlib import Path

import click

from aerodet.cli import options


@click.command()
@click.argument("labels", type=options.PATH)
@click.argument("detections", type=options.PATH)
@options.protocol
@options.iou
@options.json_file
def score(
    labels: Path,
    detections: Path,
    protocol: str | None,
    iou: float | None,
    json_file: Path | None,
) -> None:
    """Score any detector's DETECTIONS on whole images against LABELS.

    DETECTIONS is a folder or zip of Task1_<class>.txt or Task2_<class>.txt files, or COCO results.

    \b
    aerodet score DOTA/val/labelTxt found --protocol dota-v1.0
    """
    from aerodet.data.layouts import read_labels
    from aerodet.evaluation.files import score_file
    from aerodet.evaluation.protocols import get_protocol

    rules = get_protocol(protocol or "default")
    truth = read_labels(labels)
    classes = sorted({n for part in truth.values() for n in part.classes.tolist()})
    report = score_file(truth, classes, detections, rules, iou)
    click.echo(report)
    if json_file:
        report.save(json_file)
