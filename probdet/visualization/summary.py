"""A report, a comparison or a sweep in a few plain sentences."""

from collections.abc import Iterator

import numpy as np

from probdet.evaluation import Report
from probdet.evaluation.comparison import Comparison
from probdet.evaluation.report import Section, detection_results
from probdet.evaluation.severity import Sweep
from probdet.evaluation.tables import LABELS, number

_NEGLIGIBLE_GAP = 0.04  # between a stated and an observed share
_WARNING_RATIO = 1.2  # of poor boxes' sigma to good boxes', from which sigma counts as a warning


def of_report(report: Report) -> Iterator[str]:
    """Yield sentences on a report's accuracy, and on whether its scores and regions are true."""
    counts, ap = report.counts, report.ap
    if ap["AP"] is not None:
        yield f"On {report.images} images, AP is {ap['AP']:.3f} and AP50 is {ap['AP50']:.3f}."
    yield (
        f"From a score of {number(report.score_threshold or 0.0)}, there are "
        f"{counts['true_positive']} true positives, {counts['duplicate']} duplicates, "
        f"{counts['localization_error']} localization errors and {counts['false_positive']} "
        f"false positives; {counts['missed']} objects are missed."
    )
    yield from _on_scores(report)
    yield from _on_regions(report.matched, report.regions_calibrated)
    if (half_width := report.matched["half_width_90"]) is not None:
        yield f"The median half-width of the 90% regions is {half_width:.1f} px."
    yield from _on_sigma(report)


def of_comparison(comparison: Comparison) -> Iterator[str]:
    """Yield a comparison's conclusions, and a sentence on each model's regions."""
    yield from comparison.conclusions()
    for name, report in comparison.reports.items():
        on_shared_objects = {
            metric: by_model[name]["value"] for metric, by_model in comparison.metrics.items()
        }
        for sentence in _on_regions(on_shared_objects, report.regions_calibrated):
            yield f"{name}: {sentence}"


def of_sweep(sweep: Sweep) -> Iterator[str]:
    """Yield a sentence on what corruption does, and then those of the report on clean images."""
    curves = sweep.curves()
    changes = [
        f"{LABELS.get(name, name)} from {number(curves[name][0])} to {number(curves[name][-1])}"
        for name in ("AP", "reg_entropy", "coverage_90")
    ]
    yield f"From clean images to severity {max(sweep.reports)}: {'; '.join(changes)}."
    yield "The rest of this page is on the clean images."
    yield from of_report(sweep.reports[0])


def _on_scores(report: Report) -> Iterator[str]:
    results = detection_results(report)
    judged = results["not_ignored"]
    if not judged.any():
        return
    stated = report.details.kept.score[results["detection"][judged]].mean()
    correct = results["correct"][judged].mean()
    verdicts = {0: "about right on average", 1: "overconfident", -1: "underconfident"}
    verdict = verdicts[_overstatement(stated, correct)]
    yield f"Their scores average {stated:.0%}, and {correct:.0%} are correct: {verdict}."


def _on_regions(matched: Section, calibrated: bool) -> Iterator[str]:
    held_50, held_90 = matched["coverage_50"], matched["coverage_90"]
    if held_50 is None or held_90 is None:
        return
    centre, tails = _overstatement(0.5, held_50), _overstatement(0.9, held_90)
    if centre == tails:
        verdict = {0: "about right", 1: "overconfident", -1: "wider than need be"}[tails]
    elif tails == 1:
        verdict = "overconfident in the tails"
    else:
        verdict = "not quite the right shape"
    kind = "calibrated" if calibrated else "uncalibrated"
    advice = "" if calibrated or not tails else " “probdet calibrate” can mend that."
    yield (
        f"The {kind} 90% regions hold {held_90:.0%} of true boxes, and the 50% regions "
        f"{held_50:.0%}: {verdict}.{advice}"
    )


def _on_sigma(report: Report) -> Iterator[str]:
    on_good_boxes = report.partitions["true_positive"]["sigma"]
    on_poor_boxes = report.partitions["localization_error"]["sigma"]
    if on_good_boxes and on_poor_boxes:
        warns = "warns" if on_poor_boxes > _WARNING_RATIO * on_good_boxes else "does not warn"
        yield (
            f"Sigma averages {on_good_boxes:.1f} px on true positives and {on_poor_boxes:.1f} px "
            f"on localization errors: sigma {warns} of poor boxes."
        )


def _overstatement(stated: float, observed: float) -> int:
    """Return 1 if the stated share is too high, -1 if it is too low, and 0 if it is about right."""
    return int(np.sign(stated - observed)) if abs(stated - observed) > _NEGLIGIBLE_GAP else 0
