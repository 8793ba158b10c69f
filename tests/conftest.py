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
