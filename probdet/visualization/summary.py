"""A report in a few plain sentences."""

from collections.abc import Iterator

import numpy as np

from probdet.evaluation import Report
from probdet.evaluation.comparison import Comparison
from probdet.evaluation.report import Section, detection_results
from probdet.evaluation.severity import Sweep
from probdet.evaluation.tables import LABELS, number

_SLACK = 0.04  # a gap between two shares that is not worth a remark


def of_report(report: Report) -> Iterator[str]:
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
    good, bad = (
        report.partitions[name]["sigma"] for name in ("true_positive", "localization_error")
    )
    if good and bad:
        verdict = (
            "sigma warns of poor boxes" if bad > 1.2 * good else "sigma does not warn of poor boxes"
        )
        yield (
            f"Sigma averages {good:.1f} px on true positives and {bad:.1f} px on localization "
            f"errors: {verdict}."
        )


def _on_scores(report: Report) -> Iterator[str]:
    found = detection_results(report)
    if (counted := found["partition"] != "ignored").any():
        stated = report.details.kept.score[found["detection"][counted]].mean()
        right = np.mean(((found["partition"] == "true_positive") & ~found["wrong_class"])[counted])
        verdicts = {0: "about right on average", 1: "overconfident", -1: "underconfident"}
        verdict = verdicts[_side(stated - right)]
        yield f"Their scores average {stated:.0%}, and {right:.0%} are correct: {verdict}."


def _on_regions(matched: Section, calibrated: bool) -> Iterator[str]:
    half, most = matched["coverage_50"], matched["coverage_90"]
    if half is None or most is None:
        return
    centre, tails = _side(0.5 - half), _side(0.9 - most)
    if centre == tails:
        verdict = {0: "about right", 1: "overconfident", -1: "wider than need be"}[tails]
    else:
        verdict = "overconfident in the tails" if tails == 1 else "not quite the right shape"
    kind = "calibrated" if calibrated else "Gaussian"
    advice = "" if calibrated or not tails else " “probdet calibrate” can mend that."
    yield (
        f"The {kind} 90% regions hold {most:.0%} of true boxes, and the 50% regions {half:.0%}: "
        f"{verdict}.{advice}"
    )


def _side(gap: float) -> int:
    return int(np.sign(gap)) if abs(gap) > _SLACK else 0


def of_comparison(comparison: Comparison) -> Iterator[str]:
    yield from comparison.conclusions()
    for name, report in comparison.reports.items():
        on_shared_objects = {key: own[name]["value"] for key, own in comparison.metrics.items()}
        for sentence in _on_regions(on_shared_objects, report.regions_calibrated):
            yield f"{name}: {sentence}"


def of_sweep(sweep: Sweep) -> Iterator[str]:
    curves, last = sweep.curves(), max(sweep.reports)
    ends = (
        f"{LABELS.get(k, k)} from {number(curves[k][0])} to {number(curves[k][-1])}"
        for k in ("AP", "reg_entropy", "coverage_90")
    )
    yield f"From clean images to severity {last}: {'; '.join(ends)}."
    yield "The rest of this page is on the clean images."
    yield from of_report(sweep.reports[0])
