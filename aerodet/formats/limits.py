"""How much a label or detection file may hold. Those of JSON and YAML are in `aerodet.files`."""

from aerodet.errors import AerodetError

# Of one image's label file, or a list of images or classes.
LABEL_BYTES = 200_000_000
# Of one image, and the lines of such a file.
OBJECTS = 5_000_000
# Of a GeoPackage or Shapefile, whose size says little: it may hold imagery too.
FEATURES = 50_000_000
CLASSES = 10_000
# NumPy gives each object room for the longest name among them.
NAME_LENGTH = 128
# Beyond any image or map, and far enough from overflow that areas can be computed.
COORDINATE = 1e15
# A diverged detector writes any float32, and its other detections can still be scored.
DETECTED_COORDINATE = 1e39


def check(place: object, count: int, limit: int, what: str) -> None:
    if count > limit:
        raise AerodetError(f"{place}: has more than the limit of {limit:,} {what}.")
