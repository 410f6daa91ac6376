"""A certificate's guarantee in words, or why there is none. `noun` is "images" or "sequences"."""

import math
from collections.abc import Iterator

import numpy as np

from probdet.calibration.certificate import DEFAULT_CAP, Certificate
from probdet.errors import InputError


def in_words(c: Certificate, noun: str, reused: bool) -> Iterator[str]:
    """Paragraphs. `reused` says that a calibration had been fitted on the same images."""
    rule = "a score of at least" if c.order == "score" else "a hardness of at most"
    limit = f", at most {c.cap} per image" if c.pooled else ""
    yield f"Accept detections with {rule} {c.threshold:.4g}{limit}. Review the rest."

    precision = (
        f"Guaranteed: with {100 * c.confidence:g}% confidence, at least "
        f"{100 * c.target_precision:g}% of the accepted detections on new {noun} from the same "
        "source are correct: of the right class, with an IoU of at least 0.5, and not duplicates."
    )
    if not c.pooled:
        precision += (
            f" An image counts for at most {c.cap} detections, so pooled precision may be lower."
        )
    if noun == "sequences":
        precision += " Each sequence counts equally."
    yield precision

    usual = c.intervals.multiples(np.array([DEFAULT_CAP]))[0]
    yield (
        f"Guaranteed on average over calibration sets: of the accepted detections that are on an "
        f"object, at least {100 * c.intervals.coverage:g}% have all four true edges inside their "
        f"intervals. These rest on {len(c.intervals.scores)} boxes"
        + (", too few to make them finite." if math.isinf(usual) else ".")
    )
    yield (
        "Not guaranteed: that objects are found; anything about one image, one class or the "
        "detections for review; anything under another camera, scene or model; or anything at "
        f"all if these {noun} depend on each other or trained the model. Detections on crowd "
        "regions count neither way."
    )
    if reused:
        yield (
            "The calibration was fitted on images of the same names, so its hardness and sigmas "
            "are not used."
        )


def shortfall(
    needed: float, given: int, noun: str, precision: float, confidence: float
) -> InputError:
    """`needed` is about how many would do, or infinity."""
    advice = f"No threshold reaches it on these {noun}, so more would hardly help; lower the target"
    if math.isfinite(needed):
        rounded = float(f"{max(needed, 1.5 * given):.2g}")
        advice = f"It would take about {rounded:.0f} {noun}, or a lower target"
    return InputError(
        f"Cannot certify a precision of {precision:g} with {confidence:.0%} confidence from "
        f"{given} {noun}. {advice}."
    )
