"""The files that give YOLO's class numbers their names: `data.yaml` and older class lists."""

import re
from pathlib import Path
from typing import Any

from aerodet.errors import AerodetError
from aerodet.files import MAX_YAML_BYTES, parse_yaml, read_json, read_text
from aerodet.formats import limits, problems, values
from aerodet.formats.class_names import tidy
from aerodet.formats.sources import SPLIT_NAMES

Names = dict[int, str]

_NAMES_KEY = re.compile(r"""^[ \t"']*+(names|nc)["']?[ \t]*:""", re.MULTILINE | re.IGNORECASE)
_INDEX = r"\d{1,18}"
# The class lists of labelImg, Darknet and Roboflow.
_LISTS = re.compile(r"classes\.txt|[^.].*\.names|_darknet\.labels", re.IGNORECASE)
_INNER = re.compile(r"labels|obj(_.*_data)?$", re.IGNORECASE)


def data_file(path: Path) -> Path | None:
    files = [
        file
        for file in ([path] if path.is_file() else sorted(path.glob("[!.]*")))
        if file.suffix.lower() in (".yaml", ".yml")
        and _NAMES_KEY.search(read_text(file, limits.LABEL_BYTES))
    ]
    files = [file for file in files if file.stem.lower() == "data"] or files
    if len(files) > 1:
        raise AerodetError(f"Both {files[0]} and {files[1]} list classes. Give the path of one.")
    return files[0] if files else None


def load(file: Path) -> dict[str, Any]:
    # Untyped, so that `no` and `007` stay names.
    document = parse_yaml(read_text(file, MAX_YAML_BYTES).expandtabs(2), file, typed=False)
    if not isinstance(document, dict):
        raise AerodetError(f"{file}: expected the keys train, val and names.")
    return {key.lower(): value for key, value in document.items() if value not in ("null", "~")}


def listed_names(document: dict[str, Any], file: Path) -> Names:
    listed, count = document.get("names"), document.get("nc")
    if count and not (isinstance(count, str) and re.fullmatch(_INDEX, count)):
        raise AerodetError(f"{file}: 'nc' must be the number of classes.")
    limits.check(file, int(count or 0), limits.CLASSES, "classes")
    if not listed:
        return {index: f"class_{index}" for index in range(int(count or 0))}
    if isinstance(listed, list):
        listed = {str(index): name for index, name in enumerate(listed)}
    if not isinstance(listed, dict) or not all(
        re.fullmatch(_INDEX, key) and isinstance(name, str) for key, name in listed.items()
    ):
        raise AerodetError(f"{file}: 'names' must be a list, or a map from 0, 1, ... to names.")
    if count and int(count) != len(listed):
        raise AerodetError(f"{file}: 'nc' is {count}, but 'names' has {len(listed)} classes.")
    return _tidied({int(key): name for key, name in listed.items()}, file)


def _tidied(names: Names, file: Path) -> Names:
    limits.check(file, len(names), limits.CLASSES, "classes")
    with problems.at(file):
        return {index: tidy(names[index]) for index in sorted(names)}


def names_near(labels: Path) -> Names:
    """Look for the names from the labels up to the top of their data set."""
    for folder in (labels, *labels.parents)[labels.is_file() :]:
        if file := data_file(folder):
            return listed_names(load(file), file)
        if names := _label_studio_names(folder / "notes.json"):
            return names
        lists = [file for file in sorted(folder.glob("*")) if _LISTS.fullmatch(file.name)]
        if len({tuple(_numbered(file).values()) for file in lists}) > 1:
            raise AerodetError(f"{' and '.join(map(str, lists))} list different classes. Keep one.")
        if lists:
            return _numbered(lists[0])
        if not (folder.name.lower() in ("images", *SPLIT_NAMES) or _INNER.match(folder.name)):
            break
    return {}


def _label_studio_names(file: Path) -> Names:
    """Label Studio's `classes.txt` lists the classes in another order if they have custom ids."""
    match read_json(file) if file.is_file() else None:
        case {"categories": list(entries)} if all(isinstance(entry, dict) for entry in entries):
            with problems.at(file):
                pairs = {values.member(e, "id"): values.member(e, "name") for e in entries}
            return listed_names({"names": pairs}, file)
    return {}


def _numbered(file: Path) -> Names:
    names = {}
    for index, (location, line) in enumerate(values.lines(file)):
        if location != f"{file}:{index + 1}":
            raise AerodetError(
                f"{file}:{index + 1}: the line is blank, and tools disagree whether it counts as "
                f"class {index}. Write a name there if it does, or else delete the line."
            )
        names[index] = line
    return _tidied(names, file)
