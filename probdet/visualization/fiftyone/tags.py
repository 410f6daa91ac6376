"""Carrying users' tags from the datasets that they were made in to a newer one.

Other inputs make another dataset, so that no finding is stale and nothing is overwritten. Tags
belong to the pictures, objects and detections, and so are copied to wherever those appear again.
None is ever deleted. Each dataset remembers the tags that it was offered, so that one which the
user has since removed does not come back.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import fiftyone as fo
import numpy as np
from bson import ObjectId

from probdet.errors import first_few
from probdet.structures import boxes
from probdet.visualization.fiftyone import media, views
from probdet.visualization.fiftyone.documents import HIDDEN, label_fields
from probdet.visualization.fiftyone.reading import prediction_fields

_OFFERED_RUN = "probdet_offered_tags"
_LABEL_KINDS = (fo.Detections, fo.Polylines, fo.Classifications)
_SAME_OBJECT_IOU = 0.3  # between a true box and its corrected self
_SAME_DETECTION_IOU = 0.5  # between a detection and its calibrated self


class Tag(NamedTuple):
    """A tag on a sample, or on one of its labels if `field` is not empty."""

    sample_id: str
    field: str
    label_id: str
    text: str


def carry_tags(dataset: fo.Dataset, sources: Sequence[fo.Dataset]) -> list[str]:
    """Copy the tags of other datasets to the same images and labels in `dataset`.

    Args:
        dataset: gets the tags.
        sources: datasets that `load` made, with the most recently opened last.

    Returns:
        Notes for the user on what was copied, and on what has no place here.
    """
    offered: dict[Tag, str] = {}  # with the name of the dataset that has it
    notes = []
    for source in sources:
        present = tags_of(source)
        removed = _offered_to(source) - present
        places = _places(present | removed, source, dataset)
        for tag in removed:
            offered.pop(places.get(tag), None)  # type: ignore[arg-type]
        offered |= {place: source.name for tag in present if (place := places.get(tag))}
        if stranded := [tag.text for tag in present if places and not places.get(tag)]:
            notes.append(
                f"{len(stranded)} tags ({first_few(sorted(set(stranded)))}) are on images or "
                f"labels that are not here. They stay in the dataset {source.name}."
            )
    earlier = _offered_to(dataset)
    if new := set(offered) - earlier - tags_of(dataset):
        _add_tags(dataset, new)
        origins = ", ".join(sorted({offered[tag] for tag in new}))
        notes.insert(0, f"Copied {len(new)} tags from {origins}.")
    if set(offered) != earlier:
        dataset.register_run(_OFFERED_RUN, dataset.init_run(), overwrite=True)
        results = dataset.init_run_results(_OFFERED_RUN, tags=list(map(list, offered)))
        dataset.save_run_results(_OFFERED_RUN, results)
    _refresh_patches(dataset)
    return notes


def tags_of(dataset: fo.Dataset) -> set[Tag]:
    """Return all of a dataset's tags. One on a patch counts as being on its detection."""
    paths = {field: _list_path(dataset, field) for field in label_fields(dataset, *_LABEL_KINDS)}
    has_tags = [{f"{path}.tags.0": {"$exists": True}} for path in paths.values()]
    tagged = dataset.match({"$or": [{"tags.0": {"$exists": True}}, *has_tags]})
    sample_ids, sample_tags = tagged.values(["id", "tags"])
    tags = {
        Tag(sample_id, "", "", text)
        for sample_id, texts in zip(sample_ids, sample_tags, strict=True)
        for text in texts or ()
    }
    if sample_ids:
        for field, path in paths.items():
            columns = dataset.select(sample_ids).values(["id", f"{path}.id", f"{path}.tags"])
            for sample_id, label_ids, label_tags in zip(*columns, strict=True):
                for label_id, texts in zip(label_ids or (), label_tags or (), strict=True):
                    tags.update(Tag(sample_id, field, label_id, text) for text in texts or ())
    return tags | _patch_tags(dataset)


def same_images(source: fo.Dataset, dataset: fo.Dataset, ids: Iterable[str]) -> dict[str, str]:
    """Return the sample of `dataset` that shows the same picture as each of these of `source`.

    A file name alone proves nothing, since datasets and even their splits reuse names. So files
    go by their paths, or by their contents, or by name where the detections are the same.
    """
    paths = ["id", "filepath", "file_name", "image_id", f"metadata.{HIDDEN}.checksum"]

    def describe(samples: Any) -> list[dict[str, Any]]:
        names = ("id", "path", "name", "image_id", "checksum")
        columns = samples.values(paths, _allow_missing=True)
        return [dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True)]

    unmatched, candidates = describe(source.select(list(ids))), describe(dataset)
    for sample in unmatched:
        sample["checksum"] = sample["checksum"] or media.checksum_of(sample["path"])
    keys = [("path",), ("checksum", "name"), ("checksum",)]
    matches = _match_by_keys(unmatched, candidates, keys)
    if len(matches) < len(unmatched) and share_detections(source, dataset):
        matches = _match_by_keys(unmatched, candidates, [*keys, ("name",), ("image_id",)])
    return matches


def share_detections(source: fo.Dataset, dataset: fo.Dataset) -> bool:
    """Tell whether two datasets show a prediction file in common."""
    return bool(_detection_totals(source) & _detection_totals(dataset))


def _detection_totals(dataset: fo.Dataset) -> set[tuple[float, ...]]:
    """Return each model's number of detections, and the sums of their scores and of their boxes."""
    totals = set()
    for field in prediction_fields(dataset):
        path = f"{field}.detections"
        sums = [fo.Count(path), fo.Sum(f"{path}.confidence"), fo.Sum(f"{path}.bounding_box")]
        if any(values := dataset.aggregate(sums)):
            totals.add(tuple(round(value, 6) for value in values))
    return totals


def _match_by_keys(
    samples: list[dict[str, Any]], candidates: list[dict[str, Any]], keys: list[tuple[str, ...]]
) -> dict[str, str]:
    """Pair samples' ids with candidates' by the first of `keys` that fits one candidate alone."""
    matches: dict[str, str] = {}
    for key in keys:
        values = [tuple(candidate[name] for name in key) for candidate in candidates]
        counts, row_of = Counter(values), {value: row for row, value in enumerate(values)}
        for sample in samples:
            value = tuple(sample[name] for name in key)
            if None not in value and counts[value] == 1:
                matches.setdefault(sample["id"], candidates[row_of[value]]["id"])
    return matches


def _places(tags: set[Tag], source: fo.Dataset, dataset: fo.Dataset) -> dict[Tag, Tag | None]:
    """Return where each tag of `source` belongs in `dataset`, or nothing if they share no image."""
    if not tags:
        return {}
    samples = same_images(source, dataset, {tag.sample_id for tag in tags})
    if not samples:
        return {}
    labelled = {tag.sample_id for tag in tags if tag.field} & set(samples)
    old = _labels(source, labelled)
    new = _labels(dataset, {samples[sample_id] for sample_id in labelled})
    counterparts: dict[str, _Label] = {}
    for sample_id in labelled:
        for role, labels in old[sample_id].items():
            counterparts |= _match_labels(labels, new[samples[sample_id]].get(role, []))

    places: dict[Tag, Tag | None] = {}
    for tag in tags:
        places[tag] = None
        if not tag.field and tag.sample_id in samples:
            places[tag] = tag._replace(sample_id=samples[tag.sample_id])
        elif label := counterparts.get(tag.label_id):
            places[tag] = Tag(samples[tag.sample_id], label.field, label.id, tag.text)
    return places


class _Label(NamedTuple):
    """What a label is known again by. `box` is in corners, as fractions of the image."""

    field: str
    id: str
    name: str | None
    score: float | None
    box: tuple[float, ...]


def _labels(dataset: fo.Dataset, sample_ids: set[str]) -> dict[str, dict[str, list[_Label]]]:
    """Return each sample's labels by role: "detections", "outlines", or another field's name.

    A model's field is named otherwise once it is shown beside another, so models share a role.
    """
    labels: dict[str, dict[str, list[_Label]]] = {key: defaultdict(list) for key in sample_ids}
    roles: dict[str, str] = {}
    for field in prediction_fields(dataset):
        roles |= {field: "detections", f"{field}_uncertainty": "outlines"}
    samples = dataset.select(list(sample_ids))
    for field in label_fields(dataset, *_LABEL_KINDS):
        path = _list_path(dataset, field)
        for sample_id, documents in zip(*samples.values(["id", path], _raw=True), strict=True):
            for document in documents or ():
                name, score = document.get("label"), document.get("confidence")
                label = _Label(field, str(document["_id"]), name, score, _corners(document))
                labels[str(sample_id)][roles.get(field, field)].append(label)
    return labels


def _corners(label: dict[str, Any]) -> tuple[float, ...]:
    """Return the box around a stored label, which for a classification is the whole image."""
    if label.get("bounding_box"):
        x, y, width, height = label["bounding_box"]
        return x, y, x + width, y + height
    points = np.array([point for line in label.get("points") or () for point in line])
    return (*points.min(0), *points.max(0)) if len(points) else (0, 0, 1, 1)


def _match_labels(old: list[_Label], new: list[_Label]) -> dict[str, _Label]:
    """Pair one image's labels of one role, the best fits first. Return the new ones by old id."""
    if not new:
        return {}

    def same(attribute: Callable[[_Label], Any]) -> np.ndarray:
        before, after = (np.array(list(map(attribute, side)), object) for side in (old, new))
        return before[:, None] == after

    before, after = (np.array([label.box for label in side], float) for side in (old, new))
    iou = boxes.iou(before[:, None], after)
    same_box = np.isclose(before[:, None], after).all(2)  # even if it has no area
    same_name, same_score = same(lambda label: label.name), same(lambda label: label.score)
    if old[0].score is not None:
        # Calibration changes scores and nudges boxes, and `class_map` changes names.
        fits = same_box | (iou >= _SAME_DETECTION_IOU) & (same_name | same_score)
    elif (before == (0, 0, 1, 1)).all() and len(old) + len(new) > 2:
        fits = same_name & same_box
    else:
        # A correction may give an object another class, or another box, or both.
        fits = same_box | (iou >= _SAME_OBJECT_IOU) | (iou > 0) & same_name
    likeness = 2 * same_box + iou + 0.3 * same_name + same_score

    matches, taken = {}, set()
    for row, column in sorted(np.argwhere(fits).tolist(), key=lambda pair: -likeness[*pair]):
        if old[row].id not in matches and column not in taken:
            matches[old[row].id] = new[column]
            taken.add(column)
    return matches


def _offered_to(dataset: fo.Dataset) -> set[Tag]:
    """Return the tags that other datasets had for this one when it was last opened."""
    if not dataset.has_run(_OFFERED_RUN):
        return set()
    results = dataset.load_run_results(_OFFERED_RUN, cache=False)
    return {Tag(*tag) for tag in results.tags} if results else set()


def _add_tags(dataset: fo.Dataset, tags: Iterable[Tag]) -> None:
    groups = defaultdict(list)
    for tag in tags:
        groups[tag.field, tag.text].append(tag)
    for (field, text), group in sorted(groups.items()):
        samples = dataset.select(list({tag.sample_id for tag in group}))
        if field:
            is_tagged = fo.ViewField("_id").is_in([ObjectId(tag.label_id) for tag in group])
            samples.filter_labels(field, is_tagged).tag_labels(text, field)
        else:
            samples.tag_samples(text)


def _list_path(dataset: fo.Dataset, field: str) -> str:
    """Return the path of a field's list of labels, such as "ground_truth.detections"."""
    return f"{field}.{dataset.get_field(field).document_type.__name__.lower()}"


def _saved_patches(dataset: fo.Dataset) -> dict[str, fo.DatasetView]:
    """Return the saved view of each model's patches, by the model's field."""
    names = {field: f"{field}: {views.PATCHES}" for field in prediction_fields(dataset)}
    return {
        field: dataset.load_saved_view(name)
        for field, name in names.items()
        if dataset.has_saved_view(name)
    }


def _patch_tags(dataset: fo.Dataset) -> set[Tag]:
    """Return the tags on patches themselves, which FiftyOne keeps in the saved view alone."""
    tags: set[Tag] = set()
    for field, patches in _saved_patches(dataset).items():
        columns = patches.match({"tags.0": {"$exists": True}}).values(["sample_id", "id", "tags"])
        for sample_id, label_id, texts in zip(*columns, strict=True):
            tags.update(Tag(sample_id, field, label_id, text) for text in texts)
    return tags


def _refresh_patches(dataset: fo.Dataset) -> None:
    """Give the saved patches, which are copies of the detections, the tags of today."""
    _add_tags(dataset, _patch_tags(dataset))
    for field, patches in _saved_patches(dataset).items():
        in_dataset = dataset.filter_labels(field, fo.ViewField("kept")).count_label_tags(field)
        if patches.count_sample_tags() or patches.count_label_tags(field) or in_dataset:
            name = patches.name
            patches.reload()
            dataset.save_view(view=patches, overwrite=True, **dataset.get_saved_view_info(name))
