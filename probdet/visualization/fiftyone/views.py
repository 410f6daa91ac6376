"""Summary fields to sort images by, and saved views that answer the usual questions."""

import re
from collections import Counter
from collections.abc import Sequence

import fiftyone as fo
import numpy as np
from fiftyone import ViewField as F

from probdet.structures import Images
from probdet.visualization.fiftyone.attributes import ModelResults
from probdet.visualization.fiftyone.documents import Columns
from probdet.visualization.fiftyone.reading import prediction_fields

PATCHES = "patches by uncertainty"
# The outlines carry these too, so that one filter serves both fields.
OVERLAY_FILTERS = (
    *("label", "confidence", "kept", "entropy"),
    *("partition", "wrong", "wrong_class", "accepted"),
)
_MAX_CLASS_VIEWS = 100
_KEPT = F("kept") & True  # a saved view cannot hold a bare field as its filter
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
    "left_out",
    *_COUNTED_PARTITIONS.values(),
)


def field_names(field: str) -> set[str]:
    """Return the names of all the fields that predictions in `field` may add to a dataset."""
    return {field, *(f"{field}_{name}" for name in ("uncertainty", *_SUMMARIES))}


def summaries(results: ModelResults, images: Images) -> Columns:
    """Summarise each image's detections.

    Args:
        results: one model's detections.
        images: the samples, in order.

    Returns:
        Columns with one row for each image. A maximum or a mean of nothing is NaN.
    """
    shown, image = results.shown, results.image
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
        columns["for_review"] = count(~shown["accepted"])
    if results.gt is not None:
        partition = shown["partition"]
        columns["top_wrong_score"] = highest(shown["confidence"], shown["wrong"])
        columns |= {name: count(partition == key) for key, name in _COUNTED_PARTITIONS.items()}
        scored = np.isfinite(shown["energy_score"])
        total = np.bincount(image[scored], shown["energy_score"][scored], len(images))
        columns["mean_energy"] = total / np.where(count(scored), count(scored), np.nan)
        columns["missed"] = np.bincount(results.gt.image[results.missed], minlength=len(images))
        if results.left_out.any():
            columns["left_out"] = results.left_out
    return columns


def save_views(dataset: fo.Dataset, field: str, gt_field: str | None, shown: Columns) -> None:
    """Save views named "<field>: <question>". One that already has such a name is left as it is.

    Other models' fields are cut at their own thresholds in each.

    Args:
        dataset: has the detections in `field`, and their objects, if any, in `gt_field`.
        shown: the detections' attributes, whose quantiles set the views' limits.
    """
    others = [other for other in prediction_fields(dataset) if other != field]
    base = dataset.view()
    for other in others:
        base = _filtered(base, other, _KEPT)

    def quantile(name: str, level: float) -> float:
        values = shown[name][shown["kept"] & np.isfinite(shown[name])]
        return float(np.quantile(values, level)) if len(values) else 0.0

    def only(condition: fo.ViewExpression) -> fo.DatasetView:
        return _filtered(base, field, F("kept") & condition, only_matches=True)

    def save(name: str, view: fo.DatasetView, order: str | None, description: str) -> None:
        name = f"{field}: {name}"
        if not dataset.has_saved_view(name):
            view = view.sort_by(f"{field}_{order}", reverse=True) if order else view
            dataset.save_view(name, view, description=description)

    overview = _filtered(base, field, _KEPT)
    save("overview", overview, None, "Detections at or above the score threshold")
    if "entropy" in shown:
        view = only(F("entropy") >= quantile("entropy", 0.9))
        save("most uncertain", view, "max_entropy", "The tenth with the highest box entropy")
    save(PATCHES, _patches(dataset, field, shown), None, "Each detection, the least sure first")
    if "accepted" in shown:  # a certificate has its own rule, so the score threshold has no say
        view = _filtered(base, field, F("accepted") & True, only_matches=True)
        save("accepted", view, None, "All that the certificate accepted")
        view = _filtered(base, field, ~F("accepted"), only_matches=True)
        save("for review", view, "for_review", "All that the certificate did not accept")
    if gt_field is None:
        return
    for key, name in _COUNTED_PARTITIONS.items():
        save(name.replace("_", " "), only(F("partition") == key), name, "At an IoU of 0.5")
    missed = overview.filter_labels(gt_field, F(f"{field}_missed") & True)
    save("missed", missed, "missed", "Objects that no kept detection is on")
    view = only(F("wrong") & (F("confidence") >= quantile("confidence", 0.25)))
    description = "Mistakes among the top three quarters of scores"
    save("confident but wrong", view, "top_wrong_score", description)
    unexplained = F("wrong") & ((F("partition") == "false_positive") | F("wrong_class"))
    sure = F("confidence") >= quantile("confidence", 0.5)
    description = "In the top half of scores, yet on no object or on one of another class"
    save("likely label errors", only(unexplained & sure), "top_wrong_score", description)


def save_class_views(dataset: fo.Dataset, gt_field: str | None, labels: Sequence[str]) -> None:
    """Save a view of each class, since a filter in the App's sidebar acts on one field only.

    Args:
        dataset: its objects, if any, are in `gt_field`.
        labels: the class of each object and kept detection. Only the commonest get a view.
    """
    fields = prediction_fields(dataset)
    commonest = [name for name, _ in Counter(labels).most_common(_MAX_CLASS_VIEWS)]
    # FiftyOne tells views apart by their Latin letters and digits alone, hence the numbers.
    for number, name in enumerate(sorted(commonest), 1):
        view, is_of_class = dataset.view(), F("label") == F.literal(name)
        for field in fields:
            view = _filtered(view, field, F("kept") & is_of_class)
        if gt_field:
            view = view.filter_labels(gt_field, is_of_class, only_matches=False)
        counts = [F(f"{field}.detections").length() for field in [*fields, gt_field] if field]
        dataset.save_view(f"class {number}: {name:.200}", view.match(F.any(counts)))


def _filtered(
    view: fo.DatasetView, field: str, condition: fo.ViewExpression, only_matches: bool = False
) -> fo.DatasetView:
    """Filter a model's detections and their outlines alike."""
    view = view.filter_labels(field, condition, only_matches=only_matches)
    if view.has_field(f"{field}_uncertainty"):
        view = view.filter_labels(f"{field}_uncertainty", condition, only_matches=False)
    return view


def cut_in_saved_views(dataset: fo.Dataset, field: str) -> None:
    """Cut a new `field` at its threshold in the views that other models and the classes have."""
    others = set(prediction_fields(dataset)) - {field}
    for name in dataset.list_saved_views():
        owner, _, question = name.partition(": ")
        if question == PATCHES or not (owner in others or re.fullmatch(r"class \d+", owner)):
            continue
        view, info = dataset.load_saved_view(name), dataset.get_saved_view_info(name)
        if view.has_field(field):
            dataset.save_view(view=_filtered(view, field, _KEPT), overwrite=True, **info)


def _patches(dataset: fo.Dataset, field: str, shown: Columns) -> fo.DatasetView:
    """Return the kept detections as patches, by falling box entropy or else by rising score."""
    # Patches would copy their images' tags. Without those, any tag on a patch is the user's.
    untagged = dataset.filter_labels(field, _KEPT).set_field("tags", [])
    previews = [name for name in dataset.app_config.media_fields if name != "filepath"]
    patches = untagged.to_patches(field, other_fields=previews or None)
    if "entropy" in shown:
        return patches.sort_by(f"{field}.entropy", reverse=True)
    return patches.sort_by(f"{field}.confidence")
