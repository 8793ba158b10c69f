"""The example of a new format in docs/your-data.md works as it is written."""

import re
import sys
from types import ModuleType

from aerodet.data import layouts
from aerodet.data.checking import check
from aerodet.formats import registry
from tests.miniatures import write, write_image


def test_one_module_and_its_name_make_a_format(tmp_path, monkeypatch, pytestconfig):
    page = (pytestconfig.rootpath / "docs/your-data.md").read_text(encoding="utf-8")
    module = ModuleType("aerodet.formats.example")
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], vars(module))
    monkeypatch.setitem(sys.modules, module.__name__, module)
    for user in registry, layouts:
        monkeypatch.setattr(user, "FORMATS", (*user.FORMATS, "example"))
    for split in "train", "val":
        write_image(tmp_path / split / "images" / f"{split}.png")
        write(tmp_path / split / "labels" / f"{split}.csv", "storage  tank,10,10,40,20")

    train, val = layouts.training_splits(tmp_path)
    assert train.classes == ("storage tank",)
    assert val.labels["val"].boxes.tolist() == [[30, 20, 40, 20, 0]]

    write(tmp_path / "val/labels/val.csv", f"ship,1\n{'x' * 200},1,1,5,5")
    first, second = check(tmp_path).messages("error")
    assert "val.csv:1: expected" in first and "val.csv:2: the class" in second
