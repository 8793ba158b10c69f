"""Rasters on a web server, which GDAL reads by range requests."""

from http.client import HTTPException
from urllib.parse import urlsplit
from urllib.request import Request, urlopen

from aerodet.errors import AerodetError

_TIMEOUT = 30

GDAL_SETTINGS = {
    # Looking for each possible sidecar file would take dozens of requests.
    "GDAL_DISABLE_READDIR_ON_OPEN": "EMPTY_DIR",
    # GDAL would remember a failure, or a file's old content, for as long as the process lives.
    "CPL_VSIL_CURL_NON_CACHED": "/vsicurl/",
    "GDAL_HTTP_MAX_RETRY": 2,
    "GDAL_HTTP_RETRY_DELAY": 1,
    "GDAL_HTTP_CONNECTTIMEOUT": _TIMEOUT,
    "GDAL_HTTP_LOW_SPEED_TIME": _TIMEOUT,
    "GDAL_HTTP_LOW_SPEED_LIMIT": 1,
}


def is_url(source: object) -> bool:
    return isinstance(source, str) and source.lower().startswith(("http://", "https://"))


def public_url(url: str) -> str:
    """Return a URL without its password and its query, which may hold an access token."""
    try:
        parts = urlsplit(url)
    except ValueError as error:
        raise AerodetError(f"An input is not a valid URL: {error}.") from None
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def url_version(url: str) -> list[str | None]:
    """Return the headers that change when the file at a URL does; none if the server refuses."""
    try:
        # A signed URL may allow GET only.
        with urlopen(Request(url, headers={"Range": "bytes=0-0"}), timeout=_TIMEOUT) as reply:
            return [reply.headers[name] for name in ("ETag", "Last-Modified", "Content-Range")]
    except (OSError, HTTPException, ValueError):
        return []
