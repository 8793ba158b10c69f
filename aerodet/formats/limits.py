"""How much a label or detection file may hold. JSON's and YAML's limits are in `aerodet.files`."""

from aerodet.errors import AerodetError

# The size of one image's label file, or of a list of images or classes.
LABEL_BYTES = 200_000_000
# The objects in one image, and the lines in such a file.
OBJECTS = 5_000_000
# The features in a GeoPackage or Shapefile, whose size says little: it may hold imagery too.
FEATURES = 50_000_000
CLASSES = 10_000
# NumPy gives each object room for the longest name among them.
NAME_LENGTH = 128
# Larger than any image or map, and far enough from overflow that areas can be computed.
COORDINATE = 1e15
# A diverged detector writes any float32, and its other detections can still be scored.
DETECTED_COORDINATE = 1e39


def check(location: object, count: int, limit: int, what: str) -> None:
    if count > limit:
        raise AerodetError(f"{location}: has more than the limit of {limit:,} {what}.")
