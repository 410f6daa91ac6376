"""A report, a comparison or a sweep in a few plain sentences."""

from collections import Counter
from collections.abc import Iterator
from enum import Enum

import numpy as np

from probdet.evaluation import Report
from probdet.evaluation.clustered import Groups
from probdet.evaluation.comparison import Comparison
from probdet.evaluation.metrics.scores import matched_scores
from probdet.evaluation.report import detection_results, object_outcomes
from probdet.evaluation.severity import Sweep
from probdet.evaluation.slices import FAILURES, FALSE_ALARM_RATE, are_probabilities
from probdet.evaluation.tables import LABELS, number, slice_name, slices_verdict

_NEGLIGIBLE_GAP = 0.04  # between a stated and an observed share
_WIDEST_INTERVAL = 0.25  # of an observed share that can still be called about right
_WARNING_RATIO = 1.2  # of poor boxes' sigma to good boxes', from which sigma counts as a warning
_FEWEST_BOXES = 20  # of each kind, to compare their sigma
_SLICES_NAMED = 3  # for each kind of failure


class _Stated(Enum):
    """How a stated probability compares with how often its event happens."""

    TOO_HIGH = "overconfident"
    TOO_LOW = "underconfident"
    RIGHT = "about right"
    UNDECIDED = "too few to tell"


def of_report(report: Report) -> Iterator[str]:
    """Yield sentences on a report's accuracy, and on whether its scores and regions are true."""
    ap, objects = report.ap, Counter(object_outcomes(report))
    if ap["AP"] is not None:
        yield f"On {report.images} images, AP is {ap['AP']:.3f} and AP50 is {ap['AP50']:.3f}."
    yield (
        f"From a score of {number(report.score_threshold or 0.0)}, {objects['found']} of "
        f"{objects.total() - objects['ignored']} objects are found, {objects['wrong_class']} are "
        f"given the wrong class, {objects['poorly_placed']} are poorly placed and "
        f"{objects['missed']} are missed. {report.counts['false_positive']} detections are on no "
        "object."
    )
    yield from _on_scores(report)
    yield from _on_regions(report, report.details.on_object)
    if (half_width := report.matched["half_width_90"]) is not None:
        yield f"The median half-width of the 90% regions is {half_width:.1f} px."
    yield from _on_sigma(report)
    yield from _on_slices(report)


def of_comparison(comparison: Comparison) -> Iterator[str]:
    """Yield a comparison's conclusions, and a sentence on each model's regions."""
    yield from comparison.conclusions()
    for name, report in comparison.reports.items():
        for sentence in _on_regions(report, comparison.shared_rows[name]):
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
    results, kept = detection_results(report), report.details.kept
    rows = results["detection"][results["not_ignored"]]
    score, correct = kept.score[rows], results["correct"][results["not_ignored"]]
    if len(rows) and are_probabilities(score):
        verdict = _judge(score, correct, kept.image[rows])
        yield (
            f"The scores of {len(rows)} detections average {score.mean():.0%}, and "
            f"{correct.mean():.0%} are correct: {verdict.value}."
        )


def _on_regions(report: Report, rows: np.ndarray) -> Iterator[str]:
    """Yield a sentence on the regions of some `rows` of the matches, which are on objects."""
    _, kept, matches, scores, _ = report.details
    if report.family is None:
        yield (
            "These predictions do not say how far each box may be off, so there are no plots of "
            "that. “probdet calibrate” adds the uncertainty to any detector's results."
        )
        return
    box_scores, image = matched_scores(scores), kept.image[matches.detection[rows]]
    in_50, in_90 = box_scores["coverage_50"][rows], box_scores["coverage_90"][rows]
    if not len(in_90) or np.isnan(in_90).any():
        return
    centre, tails = _judge(0.5, in_50 == 1, image), _judge(0.9, in_90 == 1, image)
    centre_is_off = centre in (_Stated.TOO_HIGH, _Stated.TOO_LOW)
    if tails == _Stated.TOO_HIGH:
        verdict = "overconfident" if centre == tails else "overconfident in the tails"
    elif tails == _Stated.TOO_LOW and centre != _Stated.TOO_HIGH:
        verdict = "wider than need be"
    elif centre_is_off:
        too = "small" if centre == _Stated.TOO_HIGH else "wide"
        verdict = f"the 50% regions are too {too}"
    else:
        verdict = tails.value
    can_mend = tails in (_Stated.TOO_HIGH, _Stated.TOO_LOW) and not report.regions_calibrated
    yield (
        f"The {'calibrated' if report.regions_calibrated else 'uncalibrated'} 90% regions hold "
        f"{in_90.mean():.0%} of {len(in_90)} true boxes, and the 50% regions {in_50.mean():.0%}: "
        f"{verdict}.{' “probdet calibrate” can mend that.' if can_mend else ''}"
    )


def _on_sigma(report: Report) -> Iterator[str]:
    if min(report.counts["true_positive"], report.counts["localization_error"]) < _FEWEST_BOXES:
        return
    on_good_boxes = report.partitions["true_positive"]["sigma"]
    on_poor_boxes = report.partitions["localization_error"]["sigma"]
    if on_good_boxes and on_poor_boxes:
        warns = "warns" if on_poor_boxes > _WARNING_RATIO * on_good_boxes else "does not warn"
        yield (
            f"Sigma averages {on_good_boxes:.1f} px on well-placed boxes and {on_poor_boxes:.1f} "
            f"px on localization errors: sigma {warns} of poor boxes."
        )


def _on_slices(report: Report) -> Iterator[str]:
    if not report.slices:
        return
    sentences = [slices_verdict(report.to_dict())]
    for kind in FAILURES:
        failing = [failure for failure in report.failing_slices if failure["failure"] == kind]
        names = [
            f"{slice_name(failure)} ({failure['value']:.0%} against {failure['stated']:.0%})"
            for failure in failing[:_SLICES_NAMED]
        ]
        more = f" and {len(failing) - len(names)} more" if len(failing) > len(names) else ""
        if names:
            sentences.append(f"{kind.capitalize()}: {', '.join(names)}{more}.")
    yield " ".join(sentences)


def _judge(stated: np.ndarray | float, happened: np.ndarray, image: np.ndarray) -> _Stated:
    """Judge stated probabilities by whether their events `happened` (N,), in images (N,)."""
    everything = Groups(np.zeros(len(image), int), image, 1)
    observed = everything.share(happened).of(0)
    gap = np.mean(stated) - observed["value"]
    if abs(gap) <= _NEGLIGIBLE_GAP:
        is_precise = observed["high"] - observed["low"] <= _WIDEST_INTERVAL
        return _Stated.RIGHT if is_precise else _Stated.UNDECIDED
    if gap > 0:
        verdict, chance = _Stated.TOO_HIGH, everything.chance_of_shortfall(happened, stated)
    else:
        verdict, chance = _Stated.TOO_LOW, everything.chance_of_shortfall(~happened, 1 - stated)
    return verdict if chance[0] < FALSE_ALARM_RATE / 2 else _Stated.UNDECIDED
