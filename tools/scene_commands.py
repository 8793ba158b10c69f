"""The commands that `scene_benchmark.py` times: PROGRAM SCENE OUT MODEL [OPTION...].

Each prints the CPU seconds spent in its network last, or 0 if they are not known. Imports are part
of what is timed, so each command makes its own.
"""

import sys
import time
from collections.abc import Callable
from typing import Any

# aerodet's default, given to both so that neither merges more boxes.
_CONFIDENCE, _SLICE = 0.3, 640


def aerodet(scene: str, out: str, model: str, *options: str) -> float:
    from aerodet.cli import main

    seconds = 0.0

    def timed(method: Callable[..., Any]) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            nonlocal seconds
            began = time.thread_time()
            outputs = method(*arguments)
            seconds += time.thread_time() - began
            return outputs

        return run

    if model.endswith(".onnx"):
        from aerodet.inference.onnx_backend import Network

        Network.run = timed(Network.run)  # type: ignore[method-assign]
    else:
        from aerodet.modeling.detector import QueryDetector

        QueryDetector.forward = timed(QueryDetector.forward)  # type: ignore[method-assign]
    command = ["predict", model, scene, "--out", out, "--min-score", str(_CONFIDENCE), *options]
    main(command, standalone_mode=False)
    return seconds


def sahi(scene: str, out: str, model: str) -> float:
    """SAHI's sliced prediction with its defaults, and the least that puts its boxes on a map."""
    import numpy as np
    import pyogrio.raw
    import rasterio
    import shapely
    from sahi import AutoDetectionModel
    from sahi.predict import get_sliced_prediction

    detector = AutoDetectionModel.from_pretrained(
        "ultralytics", model_path=model, confidence_threshold=_CONFIDENCE, image_size=_SLICE
    )
    result = get_sliced_prediction(scene, detector, slice_height=_SLICE, slice_width=_SLICE)
    detections = result.object_prediction_list
    corners = np.reshape([d.mask.segmentation[0] for d in detections], (-1, 4, 2))
    columns = {
        "class": np.array([d.category.name for d in detections], object),
        "score": np.array([d.score.value for d in detections]),
        "image": np.full(len(detections), "scene", object),
    }
    with rasterio.open(scene) as raster:
        polygons = shapely.polygons(np.stack(raster.transform @ corners.T).T)
        layer = {"layer": "detections", "geometry_type": "Polygon", "crs": raster.crs.to_wkt()}
    pyogrio.raw.write(out, shapely.to_wkb(polygons), [*columns.values()], [*columns], **layer)
    return 0


if __name__ == "__main__":
    print({"aerodet": aerodet, "sahi": sahi}[sys.argv[1]](*sys.argv[2:]))
