"""Crops of the detections that are most wrong."""

import logging
from pathlib import Path

import numpy as np
from PIL import Image

from probdet.data.images import read_image
from probdet.errors import InputError
from probdet.evaluation import Report
from probdet.evaluation.report import detection_results
from probdet.structures import Metadata, Predictions
from probdet.visualization.drawing import draw

logger = logging.getLogger(__name__)

_PER_KIND = 8
_SIDE = 300


def worst_cases(report: Report, folder: Path) -> dict[str, list[tuple[Image.Image, str]]]:
    """For each kind of mistake, crops with their captions."""
    found, kept = detection_results(report), report.details.kept
    score = kept.score[found["detection"]]
    kinds = {
        "Boxes that were surest and farthest off (highest NLL)": found["nll"],
        "Most confident false positives": np.where(
            found["partition"] == "false_positive", score, np.nan
        ),
        "Most confident wrong classes": np.where(found["wrong_class"], score, np.nan),
    }
    cases: dict[str, list[tuple[Image.Image, str]]] = {}
    for kind, badness in kinds.items():
        for row in np.argsort(-badness)[: min(_PER_KIND, np.isfinite(badness).sum())]:
            try:
                crop = _crop(report, folder, {name: column[row] for name, column in found.items()})
                cases.setdefault(kind, []).append(crop)
            except InputError as error:
                logger.warning("Skipped: %s", error)
    return cases


def _crop(report: Report, folder: Path, case: dict) -> tuple[Image.Image, str]:
    one = report.details.kept[case["detection"]]
    gt, image = one.gt, one.image[0]
    pixels, name = read_image(folder / gt.images.file_name[image]), gt.images.file_name[image]
    true = gt.box[[case["object"]]] if case["object"] >= 0 else np.zeros((0, 4))
    both, size = np.vstack([one.mean, true]), np.array(pixels.shape[1::-1])
    low, high = both[:, :2].min(0), both[:, 2:].max(0)
    extent = np.minimum(max(1.4 * (high - low).max(), 48), size)
    corner = ((low + high - extent) / 2).clip(0, size - extent)

    radii = tuple(report.region_radii) if report.regions_calibrated else None
    metadata = Metadata(gt.classes, radii=radii)  # type: ignore[arg-type]
    category = gt.classes.id_column[one.label]
    shown = Predictions(one.image, category, one.score, one.mean, one.covariance, metadata=metadata)
    picture = draw(pixels, shown, true, (*corner, *np.minimum(corner + extent, size)), _SIDE)
    if not len(true):
        return picture, f"{name}: no object"
    return picture, f"{name}: {gt.classes.names[gt.label[case['object']]]}, IoU {case['iou']:.2f}"
