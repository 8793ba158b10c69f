"""Checks that two maps of a raster hold the same objects: compare_maps.py RASTER MAP MAP."""

import sys

import pyogrio.raw
import rasterio
import shapely

MAX_PIXELS = 0.05

raster, *paths = sys.argv[1:]
(*_, first, (classes,)), (*_, second, (others,)) = (
    pyogrio.raw.read(path, columns=["class"]) for path in paths
)
if not len(first) == len(second) >= 10:
    sys.exit(f"The maps have {len(first)} and {len(second)} objects.")
with rasterio.open(raster) as file:
    gaps = shapely.hausdorff_distance(shapely.from_wkb(first)[:, None], shapely.from_wkb(second))
    gaps /= file.res[0]
gaps[classes[:, None] != others] = float("inf")
worst = max(gaps.min(0).max(), gaps.min(1).max())
print(f"The maps have the same {len(first)} objects, to {worst:.1g} px.")
sys.exit(int(worst > MAX_PIXELS))
