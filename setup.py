"""Puts configs/ into the wheel. The metadata is in pyproject.toml.

In a checkout, aerodet/configs is a link to that folder, but Git on Windows makes it a text file.
"""

import shutil
from pathlib import Path

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildWithConfigs(build_py):
    def run(self) -> None:
        super().run()
        shutil.copytree("configs", Path(self.build_lib, "aerodet", "configs"), dirs_exist_ok=True)


setup(cmdclass={"build_py": BuildWithConfigs})
