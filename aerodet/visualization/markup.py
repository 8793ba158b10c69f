"""Building HTML in which every plain string is escaped."""

import base64
import io
from collections.abc import Iterable, Sequence
from html import escape

from PIL import Image

from aerodet.scenes.raster import Pixels

# The policy makes a browser refuse any request or script, should one ever get into the page.
_HEAD = """<!DOCTYPE html>
<html lang="en"><meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy"
      content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2530; background: white;
       max-width: 1080px; margin: 2em auto; padding: 0 1em }
h1 { font-size: 1.4em; overflow-wrap: anywhere }
h2 { font-size: 1.15em; margin-top: 2em; border-bottom: 1px solid #ccd3da }
svg { max-width: 100%; height: auto }
.table { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { padding: .2em .7em; text-align: right; border-bottom: 1px solid #e6eaee }
tr > :first-child { text-align: left }
.total tr:last-child { font-weight: bold }
.matrix { font-size: 13px }
.matrix td { padding: .2em .45em; border: 1px solid #e6eaee }
.matrix th { padding: .4em .2em; vertical-align: bottom }
.matrix th span { writing-mode: vertical-rl; rotate: 180deg; text-align: left;
                  max-height: 14em }
.crops { display: flex; flex-wrap: wrap; gap: 12px }
figure { margin: 0; width: 168px; font-size: 13px; overflow-wrap: anywhere }
figure img, figure b, figure small { display: block }
small { color: #5b6773 }
</style>
"""


class Html(str):
    """Markup, as opposed to text."""


def tag(name: str, *children: str, **attributes: str) -> Html:
    """Return an element. Write `class_` for `class`."""
    given = "".join(f' {key.rstrip("_")}="{escape(value)}"' for key, value in attributes.items())
    inside = "".join(child if isinstance(child, Html) else escape(child) for child in children)
    return Html(f"<{name}{given}>" if name == "img" else f"<{name}{given}>{inside}</{name}>")


def table(titles: Sequence[str], rows: Iterable[Sequence[str]], kind: str = "") -> Html:
    """A cell is text, or a finished `td`."""

    def cell(value: str) -> Html:
        return value if isinstance(value, Html) else tag("td", value)

    head = tag("tr", *(tag("th", title) for title in titles))
    body = (tag("tr", *map(cell, row)) for row in rows)
    return tag("div", tag("table", head, *body, class_=kind), class_="table")


def image(pixels: Pixels, description: str) -> Html:
    data = io.BytesIO()
    Image.fromarray(pixels).save(data, "JPEG", quality=92, subsampling=0)
    source = f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}"
    return tag("img", src=source, alt=description)


def document(title: str, parts: Iterable[Html]) -> str:
    return f"{_HEAD}{tag('title', title)}\n{tag('body', tag('h1', title), *parts)}\n</html>\n"
