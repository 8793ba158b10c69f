import os
from pathlib import Path

import pytest
from click.testing import CliRunner

from aerodet.cli import main


@pytest.fixture(scope="session")
def real_data():
    """The folder of real images and labels, which are not part of the project."""
    folder = os.environ.get("AERODET_TEST_DATA")
    if not folder:
        pytest.skip("AERODET_TEST_DATA does not name a folder of real data")
    return Path(folder)


@pytest.fixture(scope="session")
def aerodet_command():
    """Run `aerodet ...` in this process, check its exit status and return what it printed."""

    def run(*arguments, status=0):
        result = CliRunner().invoke(main, [str(a) for a in arguments], catch_exceptions=False)
        assert result.exit_code == status, result.output
        return result.output

    return run


@pytest.fixture
def events():
    """The event storage that Detectron2 models log to while they train."""
    from detectron2.utils.events import EventStorage

    with EventStorage() as storage:
        yield storage


@pytest.fixture(scope="session")
def scenes(tmp_path_factory):
    """A small generated data set, with scenes of 128 px."""
    from aerodet.data.generated import write_scenes

    folder = tmp_path_factory.mktemp("scenes")
    write_scenes(folder / "train", 4, seed=1, size=128, count=5)
    write_scenes(folder / "val", 2, seed=2, size=128, count=5)
    return folder
