"""Reading results as their writer meant them, and refusing those that seem to be misread.

What was corrected is recorded in `Metadata.applied`, so that no correction is made twice.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

from probdet.distributions.moments import scale_covariance, transform_covariance
from probdet.errors import InputError
from probdet.structures import box_formats
from probdet.structures.box_formats import as_written, image_sides, wrong_format
from probdet.structures.class_ids import (
    ClassIds,
    likelier_numbering,
    parse_class_ids,
    renumber,
    seem_reordered,
)
from probdet.structures.columns import Id, as_whole_numbers, whole_number
from probdet.structures.ground_truth import Classes, GroundTruth
from probdet.structures.match_sample import MatchSample, possible_readings
from probdet.structures.predictions import COVARIANCE_SUFFIX, Metadata, Predictions
from probdet.structures.validation import refuse_rows

_RECORD = "corrections"


@dataclass(frozen=True)
class Corrections:
    """How results differ from what their file's format prescribes. None means "check it".

    The fields are the arguments of `probdet.data.correct_predictions`, which explains each.
    """

    box_format: str | None = None
    class_shift: int | None = None
    class_ids: ClassIds | None = None
    score_scale: float | None = None
    join_by_id: bool = False

    def __post_init__(self) -> None:
        if self.box_format is not None:
            box_formats.to_corners_matrix(self.box_format)
        if self.class_shift is not None and self.class_ids is not None:
            raise InputError("Give `class_shift` or `class_ids`, not both.")
        if self.class_shift is not None and not abs(self.class_shift) < 2**62:
            raise InputError(f"`class_shift` {self.class_shift} is too large.")
        if self.score_scale is not None and not 0 < self.score_scale < math.inf:
            raise InputError(f"`score_scale` must be above 0, not {self.score_scale}.")


CORRECTIONS = tuple(field.name for field in fields(Corrections))


def recorded_corrections(predictions: Predictions) -> dict[str, Any]:
    """Return the arguments of `Corrections` that these predictions have already been through."""
    return predictions.metadata.applied.get(_RECORD, {})


def require_corrections(fitted_with: Mapping[str, Any], metadata: Metadata) -> None:
    """Refuse results that lack a correction which a calibration's or certificate's results needed.

    Args:
        fitted_with: `recorded_corrections` of the results that were fitted on.
        metadata: of the results at hand. Saying that they need no correction also settles it.
    """
    made = set(metadata.applied.get(_RECORD, {}))
    if made & {"class_shift", "class_ids"}:
        made |= {"class_shift", "class_ids"}
    as_written = {"box_format": "xywh", "class_shift": 0, "class_ids": 0, "score_scale": 1}
    needed = [
        f'`{name}="{value}"`' if isinstance(value, str) else f"`{name}={value:g}`"
        for name, value in fitted_with.items()
        if name not in made and value != as_written.get(name)
    ]
    if needed:
        raise InputError(
            f"This was fitted on results that needed {' '.join(needed)}. Give the same for these "
            "results (in Python, to correct_predictions). If they need no correction, say so with "
            "the box format xywh, a class shift of 0 or a score scale of 1."
        )


def _recording(predictions: Predictions, **made: Any) -> Predictions:
    record = {_RECORD: recorded_corrections(predictions) | made}
    return predictions.with_metadata(applied=predictions.metadata.applied | record)


def correct_against(
    gt: GroundTruth,
    predictions: Predictions,
    image: np.ndarray,
    corrections: Corrections,
    where_needed: bool = False,
) -> Predictions:
    """Make the corrections, and check by the matches that no other is needed.

    Args:
        gt: the annotations, with the sizes of their images.
        predictions: the N detections.
        image: (N,) their rows of `gt.images`, or -1.
        corrections: what the user says of the results.
        where_needed: whether to leave out a correction that the results are clearly better without,
            as when one setting serves several files.

    Returns:
        The N detections, with corners in pixels and the ground truth's category ids.
    """
    sample = MatchSample.draw(gt, image, predictions.score)
    box_format = _checked_box_format(gt, predictions, sample, corrections.box_format, where_needed)
    predictions = with_box_format(predictions, box_format)
    if predictions.metadata.relative:
        sides = image_sides(gt.images, image)
        sides[image < 0] = 1  # these detections are left out
        predictions = in_pixels(predictions, sides)
    corrections = _checked_class_ids(gt, predictions, image, sample, corrections, where_needed)
    predictions = with_class_ids(predictions, corrections, gt.classes)
    if where_needed and predictions.score.max(initial=0) <= 1:
        return predictions
    return with_score_scale(predictions, corrections.score_scale)


def with_box_format(predictions: Predictions, box_format: str | None) -> Predictions:
    """Read the boxes and their covariances in another format, which may leave them relative."""
    if box_format is None or "box_format" in recorded_corrections(predictions):
        return predictions
    if predictions.metadata.relative:  # the file's own format says what its boxes are
        return predictions
    if box_format != predictions.read_as:
        matrix = box_formats.to_corners_matrix(box_format)
        mean = as_written(predictions.mean, predictions.read_as) @ matrix.T
        problem = (
            f"read as {box_formats.in_words(box_format)}, its box has a negative size; check "
            "`box_format`."
        )
        refuse_rows(mean[:, 2:] < mean[:, :2], f"{predictions.source}, record", problem)
        matrix = matrix @ np.linalg.inv(box_formats.to_corners_matrix(predictions.read_as))
        predictions = _with_geometry(predictions, mean, transform_covariance, matrix)
        predictions = predictions.with_metadata(relative=box_formats.is_relative(box_format))
    return _recording(predictions, box_format=box_format)


def in_pixels(predictions: Predictions, sides: np.ndarray) -> Predictions:
    """Scale relative boxes by the (N, 4) width, height, width and height of their images."""
    problem = "its box is relative, but its image's size is not known; give `images`."
    refuse_rows(sides <= 0, f"{predictions.source}, record", problem)
    sides = sides.astype(float)
    scaled = _with_geometry(predictions, predictions.mean * sides, scale_covariance, sides)
    return scaled.with_metadata(relative=False)


def _with_geometry(
    predictions: Predictions, mean: np.ndarray, transform: Any, factor: np.ndarray
) -> Predictions:
    """Return the detections with new boxes, and `transform(covariance, factor)` for each one."""
    if predictions.metadata.family != "gaussian":
        raise InputError(f"{predictions.source} is calibrated already; leave out `box_format`.")
    covariance = predictions.covariance
    return predictions.replace(
        mean=mean,
        covariance=None if covariance is None else transform(covariance, factor),
        extras={
            name: transform(column, factor) if name.endswith(COVARIANCE_SUFFIX) else column
            for name, column in predictions.extras.items()
        },
    )


def _checked_box_format(
    gt: GroundTruth,
    predictions: Predictions,
    sample: MatchSample,
    given: str | None,
    where_needed: bool,
) -> str | None:
    """Return the format to read the boxes in, or refuse one that is clearly worse than another."""
    metadata, read_as = predictions.metadata, predictions.read_as
    if metadata.model:  # probdet wrote these boxes, so only the annotations can be misread
        given = None if where_needed else given
    is_known = bool(metadata.model) or "box_format" in recorded_corrections(predictions)
    is_settled = read_as in (given, recorded_corrections(predictions).get("box_format"))
    if is_settled or gt.relative or not len(sample.detection):
        return given

    numbers = as_written(predictions.mean[sample.detection], read_as)
    sides, true_boxes = image_sides(gt.images, sample.detection_image), gt.box[sample.object]
    current = read_as if given is None or is_known or metadata.relative else given
    boxes = box_formats.to_pixels(numbers, current, sides) * (sides if metadata.relative else 1)
    before = sample.overlaps(boxes, true_boxes)
    if sample.fits_well(before):
        return given

    gains, is_open = {}, not (is_known or metadata.relative)
    if is_open:
        for box_format, corners in possible_readings(numbers, sides).items():
            gains["box_format", box_format] = sample.gain(before, corners, true_boxes)
    annotated_as = box_formats.annotated_as(gt)
    if annotated_as == "xywh":
        true_sides = image_sides(gt.images, sample.object_image)
        readings = possible_readings(as_written(true_boxes, annotated_as), true_sides)
        for box_format, corners in readings.items():
            # Where mending either file helps as much, results are the likelier to be at fault.
            gains["gt_box_format", box_format] = 0.9 * sample.gain(before, boxes, corners)

    keep = f'`box_format="{read_as}"`'
    if any(gains.values()):
        option, likelier = max(gains, key=lambda reading: gains[reading])
        if option == "gt_box_format":
            raise wrong_format(gt.source, likelier, annotated_as, option, keep)
        if where_needed and likelier == read_as:
            return None
        raise wrong_format(predictions.source, likelier, current, option, keep)
    by_shape = box_formats.format_by_shape(numbers, read_as, sides, clipped=False)
    if by_shape and is_open and given is None and not box_formats.look_like_fractions(true_boxes):
        raise wrong_format(predictions.source, by_shape, read_as, "box_format", keep)
    return given


def check_boxes_alone(predictions: Predictions) -> None:
    """Refuse results whose numbers alone show that they are fractions or corners."""
    metadata, read_as = predictions.metadata, predictions.read_as
    if metadata.model or metadata.relative or "box_format" in recorded_corrections(predictions):
        return
    numbers = as_written(predictions.mean[box_formats.evenly_spaced(len(predictions))], read_as)
    likelier = box_formats.format_by_shape(numbers, read_as, np.zeros_like(numbers), clipped=False)
    numbers = np.unique(numbers, axis=0)
    if likelier is None and read_as == "xywh" and len(numbers) >= 8:
        # As corners, x1 / x2 ranges up to 1 and never beyond. Nothing stops x / width there.
        ratio = numbers[:, :2] / numbers[:, 2:].clip(min=1e-9)
        if 0.65 < ratio.max() <= 1 and ratio.std(0).min() > 0.15:
            likelier = "xyxy"
    if likelier:
        keep = f'`box_format="{read_as}"`'
        raise wrong_format(predictions.source, likelier, read_as, "box_format", keep)


def with_class_ids(
    predictions: Predictions, corrections: Corrections, classes: Classes | None
) -> Predictions:
    """Renumber the categories as `corrections` says. `classes` are the ground truth's, if known."""
    shift, class_ids = corrections.class_shift, corrections.class_ids
    if (shift is None and class_ids is None) or _has_settled_classes(predictions):
        return predictions
    ids = as_whole_numbers(predictions.category_id)
    if shift == 0:
        return _recording(predictions, class_shift=0)
    if ids is None or (classes is not None and predictions.metadata.classes not in (None, classes)):
        raise InputError(f"{predictions.source} names its classes; rename them with `class_map`.")
    target = _targets(ids, corrections, classes)
    predictions = predictions.replace(category_id=renumber(ids, target))
    if predictions.probs is not None and classes is not None:
        predictions = predictions.with_metadata(classes=_vector_order(classes, target, shift))
    if class_ids is None:
        return _recording(predictions, class_shift=shift)
    if not isinstance(class_ids, str):
        class_ids = ",".join(f"{written}={meant}" for written, meant in class_ids.items())
    return _recording(predictions, class_ids=class_ids)


def _has_settled_classes(predictions: Predictions) -> bool:
    made = recorded_corrections(predictions)
    return "class_shift" in made or "class_ids" in made


def _targets(ids: np.ndarray, corrections: Corrections, classes: Classes | None) -> dict[int, Id]:
    """Return the category id that each of the (N,) ids stands for, and any others given."""
    shift = corrections.class_shift or 0
    target: dict[int, Id] = {key: key + shift for key in np.unique(ids).tolist()}
    if corrections.class_ids is not None:
        target |= parse_class_ids(corrections.class_ids, classes)
    return target


def _vector_order(classes: Classes, target: dict[int, Id], shift: int | None) -> Classes:
    """Return the classes that the model has, in the order of its own ids and its class vector."""
    name_of = dict(zip(classes.ids, classes.names, strict=True))
    if shift is None:
        ids = [target[written] for written in sorted(target) if target[written] in name_of]
    else:
        ids = [key for key in classes.ids if isinstance(key, str) or key >= shift]
    return Classes(tuple(ids), tuple(name_of[key] for key in ids))


def _checked_class_ids(
    gt: GroundTruth,
    predictions: Predictions,
    image: np.ndarray,
    sample: MatchSample,
    corrections: Corrections,
    where_needed: bool,
) -> Corrections:
    """Return the corrections to make, or refuse ids that clearly stand for other classes."""
    without = replace(corrections, class_shift=None, class_ids=None)
    is_given = corrections != without
    # Names say what the ids mean, unless they may only have been copied from the annotations.
    if predictions.metadata.model or predictions.metadata.classes not in (None, gt.classes):
        return without if where_needed else corrections
    if _has_settled_classes(predictions) or gt.rules.maps_to_coco or gt.relative:
        return corrections
    if (ids := as_whole_numbers(predictions.category_id)) is None:
        return without if where_needed else corrections
    if corrections.class_shift == 0 or not len(ids):
        return corrections
    current = _targets(ids, corrections, gt.classes)
    if not is_given and predictions.category_id.dtype == object:
        written = set(predictions.category_id.tolist())
        if written <= set(gt.classes.names):  # classes that are called "1", "2" and so on
            return corrections
    if gt.classes.id_column.dtype == object and not is_given:
        spelled = {whole_number(key): key for key in gt.classes.ids}
        current = {key: spelled.get(key, key) for key in current}

    detection, matched = sample.pairs(predictions.mean[sample.detection], gt.box[sample.object])
    if seem_reordered(gt, current, ids[detection], gt.label[matched]):
        # Rare classes need more matches than the first sample holds.
        sample = MatchSample.draw(gt, image, predictions.score, size=20)
        detection, matched = sample.pairs(predictions.mean[sample.detection], gt.box[sample.object])
    likelier = likelier_numbering(gt, current, ids[detection], gt.label[matched])
    if likelier is None:
        return corrections
    if where_needed and all(written == meant for written, meant in likelier.target.items()):
        return without
    message = f"The class ids of {predictions.source} look {likelier.cause}, against {gt.source}. "
    if not set(current.values()) <= set(gt.classes.ids):
        unknown = min(key for key, meant in current.items() if meant not in gt.classes.ids)
        raise InputError(
            f"{message}No class fits the id {unknown}, so the file may hold class indices instead "
            f"of category ids. Give {likelier.setting} to read them so."
        )
    raise InputError(
        f"{message}Give {likelier.setting} to read them so. (If they are right as written, give "
        "`class_shift=0`.)"
    )


def with_score_scale(predictions: Predictions, scale: float | None) -> Predictions:
    """Divide the scores by `scale`, unless that is None or has been done."""
    if scale is None or "score_scale" in recorded_corrections(predictions):
        return predictions
    return _recording(predictions.replace(score=predictions.score / scale), score_scale=scale)


def likely_score_scale(predictions: Predictions) -> int | None:
    """Return 100 or 1000, for example, if the scores seem to run to that and not to 1."""
    if not len(predictions) or recorded_corrections(predictions).get("score_scale") == 1:
        return None
    highest = predictions.score.max()
    if highest <= 5 or predictions.score.min() < 0:  # logits and margins have no scale
        return None
    return 10 ** math.ceil(math.log10(highest))


def check_score_threshold(predictions: Predictions, threshold: float | None) -> None:
    """Refuse a threshold between 0 and 1 on scores that run to 100, for example."""
    if threshold is not None and 0 < threshold < 1 and (scale := likely_score_scale(predictions)):
        scale *= recorded_corrections(predictions).get("score_scale", 1)
        raise InputError(
            f"The scores of {predictions.source} seem to run from 0 to {scale:g}, so a threshold "
            f"of {threshold:g} would keep nearly all. Give `score_scale={scale:g}` to divide them."
        )


def describe_corrections(predictions: Predictions) -> list[str]:
    """Return notes for the user on how the results were read."""
    made, notes = recorded_corrections(predictions), []
    if "box_format" in made:
        notes.append(f"The results' boxes were read as {box_formats.in_words(made['box_format'])}.")
    if made.get("class_shift"):
        notes.append(f"The results' class ids were shifted by {made['class_shift']}.")
    if "class_ids" in made:
        notes.append(f"The results' class ids were read as {made['class_ids']}.")
    if "score_scale" in made:
        notes.append(f"The scores were divided by {made['score_scale']:g}.")
    elif scale := likely_score_scale(predictions):
        notes.append(
            f"The scores seem to run from 0 to {scale}; `score_scale={scale}` divides them."
        )
    return notes
