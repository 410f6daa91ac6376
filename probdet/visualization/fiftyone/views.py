"""Summary fields to sort images by, and saved views that answer the usual questions."""

import fiftyone as fo
import numpy as np
from fiftyone import ViewField as F

from probdet.evaluation import Report
from probdet.structures import Images
from probdet.structures.columns import positions
from probdet.visualization.fiftyone.documents import Columns

# The overlay carries these too, so that one filter serves both fields.
OVERLAY_FILTERS = ("confidence", "kept", "entropy", "partition", "wrong", "wrong_class", "accepted")
_COUNTED_PARTITIONS = {
    "duplicate": "duplicates",
    "localization_error": "localization_errors",
    "false_positive": "false_positives",
}
_SUMMARIES = (
    "max_entropy",
    "for_review",
    "top_wrong_score",
    "mean_energy",
    "missed",
    *_COUNTED_PARTITIONS.values(),
)


def field_names(field: str) -> set[str]:
    """Return the names of all the fields that predictions in `field` may add to a dataset."""
    return {field, *(f"{field}_{name}" for name in ("uncertainty", *_SUMMARIES))}


def summaries(shown: Columns, image: np.ndarray, images: Images, report: Report | None) -> Columns:
    """Summarise each image's detections at or above the score threshold.

    Args:
        shown: the detections' attributes, with N rows each.
        image: (N,), each detection's row in `images`.
        images: the dataset's samples, in order.
        report: the evaluation, if there is one.

    Returns:
        Columns with one row for each image. A maximum or a mean of nothing is NaN.
    """
    kept, columns = shown["kept"], {}

    def count(mask: np.ndarray) -> np.ndarray:
        return np.bincount(image[mask], minlength=len(images))

    def highest(values: np.ndarray, mask: np.ndarray) -> np.ndarray:
        maxima = np.full(len(images), np.nan)
        np.fmax.at(maxima, image[mask], values[mask])
        return maxima

    if "entropy" in shown:
        columns["max_entropy"] = highest(shown["entropy"], kept)
    if "accepted" in shown:
        columns["for_review"] = count(kept & ~shown["accepted"])
    if report is not None:
        partition, gt = shown["partition"], report.details.kept.gt
        columns["top_wrong_score"] = highest(shown["confidence"], shown["wrong"])
        columns |= {name: count(partition == key) for key, name in _COUNTED_PARTITIONS.items()}
        scored = np.isfinite(shown["energy_score"])
        total = np.bincount(image[scored], shown["energy_score"][scored], len(images))
        columns["mean_energy"] = total / np.where(count(scored), count(scored), np.nan)
        missed = positions(gt.images.id, images.id)[gt.image[report.details.missed]]
        columns["missed"] = np.bincount(missed, minlength=len(images))
    return columns


def save_views(dataset: fo.Dataset, field: str, gt_field: str | None, shown: Columns) -> None:
    """Save views named "<field>: <question>". One that already has such a name is left as it is.

    Args:
        dataset: has the detections in `field`, and their objects, if any, in `gt_field`.
        shown: the detections' attributes, whose quantiles set the views' limits.
    """

    def quantile(name: str, level: float) -> float:
        values = shown[name][shown["kept"] & np.isfinite(shown[name])]
        return float(np.quantile(values, level)) if len(values) else 0.0

    def only(condition: fo.ViewExpression, everywhere: bool = False) -> fo.DatasetView:
        view = dataset.filter_labels(field, F("kept") & condition, only_matches=not everywhere)
        if "entropy" in shown:
            view = view.filter_labels(f"{field}_uncertainty", condition, only_matches=False)
        return view

    def save(name: str, view: fo.DatasetView, order: str | None, description: str) -> None:
        name = f"{field}: {name}"
        if not dataset.has_saved_view(name):
            view = view.sort_by(f"{field}_{order}", reverse=True) if order else view
            dataset.save_view(name, view, description=description)

    # A saved view cannot hold a bare field as its filter.
    everything = only(F("kept") & True, everywhere=True)
    save("overview", everything, None, "Detections at or above the score threshold")
    if "entropy" in shown:
        view = only(F("entropy") >= quantile("entropy", 0.9))
        save("most uncertain", view, "max_entropy", "The tenth with the highest box entropy")
    if "accepted" in shown:
        save("for review", only(~F("accepted")), "for_review", "Not accepted by the certificate")
    if gt_field is None:
        return
    for key, name in _COUNTED_PARTITIONS.items():
        save(name.replace("_", " "), only(F("partition") == key), name, "At an IoU of 0.5")
    missed = everything.filter_labels(gt_field, F(f"{field}_missed") == True)  # noqa: E712
    save("missed", missed, "missed", "Objects that no kept detection is on")
    view = only(F("wrong") & (F("confidence") >= quantile("confidence", 0.25)))
    description = "Mistakes among the top three quarters of scores"
    save("confident but wrong", view, "top_wrong_score", description)
    unexplained = F("wrong") & ((F("partition") == "false_positive") | F("wrong_class"))
    sure = F("confidence") >= quantile("confidence", 0.5)
    description = "In the top half of scores, yet on no object or on one of another class"
    save("likely label errors", only(unexplained & sure), "top_wrong_score", description)
