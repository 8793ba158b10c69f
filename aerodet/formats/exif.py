"""Labels that were drawn on a photo as it is stored, by a tool that ignores EXIF orientation."""

from contextlib import suppress
from dataclasses import replace

from PIL import ExifTags
from PIL.JpegImagePlugin import JpegImageFile

from aerodet.errors import AerodetError
from aerodet.formats.records import LabelledImage
from aerodet.scenes.raster import Raster

# The orientations that swap an image's sides, and whether they then mirror it in x and in y.
_MIRRORS = {5: (False, False), 6: (True, False), 7: (True, True), 8: (False, True)}


def with_exif_orientation(image: LabelledImage) -> LabelledImage:
    """Apply a JPEG's EXIF orientation to its labels, if they state the size before rotation."""
    size = image.stated_size
    if not size or size[0] == size[1] or image.path.suffix.lower() not in (".jpg", ".jpeg"):
        return image
    # A missing or broken image is reported where it is needed.
    with (
        suppress(AerodetError, OSError, SyntaxError, ValueError),
        JpegImageFile(image.path) as file,
    ):
        mirrors = _MIRRORS.get(file.getexif().get(ExifTags.Base.Orientation, 1))
        if mirrors and file.size == size:
            with Raster(image.path) as raster:
                shown = raster.width, raster.height
            if shown == size[::-1]:
                corners = image.objects.corners[..., ::-1].copy()
                for axis in (axis for axis in (0, 1) if mirrors[axis]):
                    corners[..., axis] = shown[axis] - corners[..., axis]
                return replace(
                    image, objects=image.objects.with_corners(corners), stated_size=shown
                )
    return image
