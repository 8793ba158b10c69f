"""Reading XML within limits, for all the formats that use it."""

from collections.abc import Sequence
from pathlib import Path
from xml.etree.ElementTree import Element, TreeBuilder
from xml.parsers import expat

from aerodet.errors import AerodetError
from aerodet.files import MAX_DEPTH, reading, too_deep
from aerodet.formats import limits, values

# No attribute of a file can have this name.
_LINE = " line"


def read_xml(file: Path, root: str, limit: int = limits.LABEL_BYTES) -> Element:
    """Return the tree, whose top must be `root`, with its tags in lower case."""
    with reading(file, limit):
        data = file.read_bytes()  # XML states its own encoding
    skipped, depth = data.count(b"\n", 0, len(data) - len(data.lstrip())), 0
    builder, parser = TreeBuilder(), expat.ParserCreate()

    def start(tag: str, attributes: dict[str, str]) -> None:
        nonlocal depth
        if (depth := depth + 1) > MAX_DEPTH:
            raise too_deep(file)
        attributes[_LINE] = str(parser.CurrentLineNumber + skipped)
        builder.start(tag.lower(), attributes)

    def end(tag: str) -> None:
        nonlocal depth
        depth -= 1
        builder.end(tag.lower())

    def refuse(*_: object) -> None:
        """Entities can name other files, and both can make a small file expand without bound."""
        line = parser.CurrentLineNumber + skipped
        raise AerodetError(f"{file}:{line}: a label file may not declare entities or attributes.")

    parser.StartElementHandler, parser.EndElementHandler = start, end
    parser.EntityDeclHandler = parser.AttlistDeclHandler = refuse
    parser.CharacterDataHandler, parser.buffer_text = builder.data, True
    try:
        parser.Parse(data.lstrip(), True)
    except expat.ExpatError as error:
        cause = expat.ErrorString(error.code)
        raise AerodetError(f"{file}:{error.lineno + skipped}: not valid XML: {cause}.") from None
    except (ValueError, LookupError) as error:
        raise AerodetError(f"{file}:1: {error!s:.100}. Save the file as UTF-8.") from None
    if (tree := builder.close()).tag != root.lower():
        raise AerodetError(f"{file}: expected <{root}>, not <{tree.tag:.100}>.")
    return tree


def child_numbers(box: Element, tags: Sequence[str]) -> list[float]:
    texts = {element.tag: element.text for element in box}
    if missing := [tag for tag in tags if not texts.get(tag)]:
        raise AerodetError(f"<{box.tag}> has no <{missing[0]}>.")
    return [values.number(texts[tag]) for tag in tags]


def location_of(element: Element, file: Path) -> str:
    return f"{file}:{element.get(_LINE)}"
