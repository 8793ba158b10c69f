from itertools import islice

import pytest

from tests import fuzz


@pytest.mark.parametrize("name", fuzz.TARGETS)
def test_damaged_files_are_read_or_refused(tmp_path, name):
    target = fuzz.TARGETS[name]
    sample = fuzz.prepare(target, tmp_path)
    for _, finding in islice(fuzz.attempts(target, tmp_path, sample, seed=0), 60):
        if finding:
            raise finding


def test_a_crash_is_a_finding(tmp_path):
    def read(folder, thorough):
        float((folder / "a.txt").read_bytes())

    target = fuzz.Target(read, lambda: {"a.txt": "1.5"})
    inputs = fuzz.attempts(target, tmp_path, fuzz.prepare(target, tmp_path), seed=0)
    assert {type(finding) for _, finding in islice(inputs, 30)} == {ValueError, type(None)}
