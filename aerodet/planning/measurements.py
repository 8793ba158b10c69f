"""What a plan needs to know of the labels and the images. No pixel is read."""

from dataclasses import dataclass

import numpy as np

from aerodet.formats.records import Split
from aerodet.geometry.boxes import Floats
from aerodet.geometry.regions import centred_in
from aerodet.scenes.raster import Raster


@dataclass(frozen=True)
class Measurements:
    """Sizes are in the images' own pixels.

    Attributes:
        boxes: (N, 5) the labels, with the longer side first.
        images: (N,) the number of each label's image.
        extents: (I, 2) the width and height of each image, or of its labelled area.
        labelled_areas: (I,) the labelled area of each image, in square pixels.
        georeferenced: whether all the images have a georeference, and so are seen from above.
    """

    boxes: Floats
    images: np.ndarray
    extents: Floats
    labelled_areas: Floats
    georeferenced: bool

    @classmethod
    def of(cls, split: Split) -> "Measurements":
        boxes, extents, labelled_areas, georeferenced = [], [], [], True
        for image in split.images:
            boxes.append(image.objects[centred_in(image.objects.corners, image.area)].boxes)
            with Raster(image.path) as raster:
                size = raster.width, raster.height
                georeferenced &= raster.georeference is not None
            x0, y0, x1, y1 = (0, 0, *size) if image.area is None else image.area.bounds
            extents.append((x1 - x0, y1 - y0))
            labelled_areas.append(size[0] * size[1] if image.area is None else image.area.area)
        images = np.repeat(np.arange(len(boxes)), list(map(len, boxes)))
        return cls(
            np.concatenate(boxes),
            images,
            np.array(extents),
            np.array(labelled_areas),
            georeferenced,
        )

    @property
    def sizes(self) -> Floats:
        """The square roots of the labels' areas."""
        return np.sqrt(self.boxes[:, 2] * self.boxes[:, 3])

    @property
    def oriented(self) -> bool:
        """Whether any label is rotated by more than a degree from the image's axes."""
        return bool((np.abs(self.boxes[:, 4] % 90 - 45) < 44).any())

    def occupancy(self, side: float, shift: float = 0) -> np.ndarray:
        """Return the number of labels in each cell of a square grid that holds any."""
        cells = np.column_stack([self.images, (self.boxes[:, :2] / side + shift) // 1])
        return np.unique(cells, axis=0, return_counts=True)[1]

    def crowding(self, side: float) -> int:
        """Return the 98th percentile of the number of labels in occupied squares of this side."""
        counts = np.concatenate([self.occupancy(side), self.occupancy(side, 0.5)])
        return int(np.percentile(counts, 98, method="higher"))

    def tiles(self, side: float, overlap: float) -> float:
        """Estimate how many tiles cover the labelled areas."""
        grids = np.ceil((self.extents - overlap) / (side - overlap)).clip(1).prod(1)
        return float(np.maximum(1, grids * self.labelled_areas / self.extents.prod(1)).sum())
