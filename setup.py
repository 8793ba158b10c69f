"""Lets older tools build the project. The metadata is in pyproject.toml."""

from setuptools import setup

setup()
