"""Setting and checking the values of a config, which may be any nested dict."""

import ast
import difflib
import math
import re
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from aerodet.errors import AerodetError
from aerodet.files import parse_yaml


def merge_overrides(cfg: dict[str, Any], overrides: Sequence[Any]) -> None:
    """Merge `KEY VALUE ...` pairs, as typed on a command line or as Python values."""
    if len(overrides) % 2:
        raise AerodetError(
            f"Config settings are a list of KEY VALUE pairs. Got: {' '.join(map(str, overrides))}"
        )
    for key, value in zip(overrides[::2], overrides[1::2], strict=True):
        set_key(cfg, key, value)


def set_key(cfg: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key that exists, converting the value to the key's type."""
    node, leaf = locate(cfg, key)
    if leaf not in node or isinstance(node[leaf], dict):
        raise unknown_key(cfg, key)
    node[leaf] = converted(key, node[leaf], value)


def locate(cfg: dict[str, Any], key: str) -> tuple[dict[str, Any], str]:
    """Return the node that would hold a dotted key, or an empty one, and the key's last part."""
    *parents, leaf = key.split(".")
    for parent in parents:
        cfg = cfg[parent] if isinstance(cfg.get(parent), dict) else {}
    return cfg, leaf


def unknown_key(cfg: dict[str, Any], key: str) -> AerodetError:
    close = difflib.get_close_matches(key[:200].upper(), [name for name, _ in flatten(cfg)], 1)
    hint = f" Did you mean {close[0]}?" if close else ""
    hint = " Options (see --help) go before the KEY VALUE pairs." if key.startswith("-") else hint
    return AerodetError(f"{key[:200]!r} is not a config key.{hint}")


def converted(key: str, current: Any, value: Any) -> Any:
    """Return a key's new value. Unlike yacs, take 1 for 1.0, 2024 for "2024", `false` for False."""
    try:
        return _like((_ITEMS[key],) if key in _ITEMS else current, value)
    except (TypeError, ValueError, KeyError, OverflowError, SyntaxError, AerodetError):
        like = f"a value like {reprlib.repr(current)}"
        example = "a list of numbers" if key in _ITEMS else like
        raise AerodetError(f"{key} takes {example}, not {reprlib.repr(value)}.") from None


# One Python string, which is how yacs is given a text that looks like another value.
_QUOTED = re.compile(r"""(['"])(?:(?!\1)[^\\]|\\.)*+\1""")
# An example item, which gives the type, for each list that is empty by default.
_ITEMS = {
    "INPUT.BANDS": 0,
    "INPUT.VALUE_RANGE": 0.0,
    "INPUT.RESOLUTION": 0.0,
    "SOLVER.STEPS": 0,
    "TEST.THRESHOLDS": 0.0,
    "TEST.COUNT_ERROR": 0.0,
}


def _like(default: Any, value: Any) -> Any:
    """Return `value`, parsed if it is text, as the type of `default`."""
    if isinstance(default, list | tuple):
        value = _parse_list(value) if isinstance(value, str) else value
        items = value if isinstance(value, list | tuple) else [value]
        if default and isinstance(default[0], int | float):
            items = [_like(default[0], item) for item in items]
        elif default and isinstance(default[0], list | tuple):  # anchors: by level, or one list
            items = [_numbers(item) for item in items]
        return type(default)(items)
    if default is None:
        return parse_yaml(value, "value") if isinstance(value, str) else value
    kind = type(default)
    if kind is str and isinstance(value, str) and _QUOTED.fullmatch(value):
        return ast.literal_eval(value)
    if isinstance(value, str) and kind is not str:
        value = {"true": True, "false": False}[value.lower()] if kind is bool else kind(value)
    if type(value) not in {str: (str, int, float), float: (int, float)}.get(kind, (kind,)):
        raise TypeError(value)
    if kind is float and math.isnan(value):
        raise ValueError(value)
    return kind(value)


def _parse_list(text: str) -> list[Any]:
    """Read `(1, 2)`, `[a, b]`, `1,2`, `a` or `[[1], (2,)]`."""
    text = text.strip()
    if re.fullmatch(r"[-+\d.eE,\s()\[\]]*", text):
        text = text.replace("(", "[").replace(")", "]")
    elif text.startswith("(") and text.endswith(")"):
        text = text[1:-1]
    items = parse_yaml(f"[{text}]", "value")
    return items[0] if len(items) == 1 and isinstance(items[0], list) else items


def _numbers(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return [_numbers(part) for part in item]
    return item if type(item) is int else _like(0.0, item)


def flatten(node: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted keys of a nested config with their values."""
    for name, value in node.items():
        if isinstance(value, Mapping):
            yield from flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def choice(key: str, value: str, choices: Sequence[str]) -> str:
    """Return `value` if it is one of `choices`."""
    if value not in choices:
        raise AerodetError(f"{key} must be one of {', '.join(choices)}, not '{value}'.")
    return value


def positive(key: str, value: Any) -> Any:
    """Return `value` if it is above zero."""
    if not value > 0:
        raise AerodetError(f"{key} must be above 0, not {value}.")
    return value


def fraction(key: str, value: float) -> float:
    """Return `value` if it is from 0 to 1."""
    if not 0 <= value <= 1:
        raise AerodetError(f"{key} must be from 0 to 1, not {value}.")
    return value
