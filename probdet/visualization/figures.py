"""The report's plots, as Matplotlib figures. Each takes a `Report`, or several by name."""

import io
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from matplotlib.figure import Figure

from probdet import distributions, file_kinds
from probdet.distributions import gaussian
from probdet.errors import InputError
from probdet.evaluation import Report
from probdet.evaluation.matching.partitions import PARTITIONS
from probdet.evaluation.metrics.calibration_errors import equal_mass_bins
from probdet.evaluation.metrics.scores import residuals
from probdet.evaluation.report import detection_results
from probdet.evaluation.severity import Sweep
from probdet.evaluation.tables import LABELS
from probdet.files import PathLike, write_bytes
from probdet.visualization.plot_style import finished, line_style, new_plot, plain_ticks, relabelled
from probdet.visualization.regions import COLOURS

if TYPE_CHECKING:
    from probdet.calibration.risk import RiskReport

Reports = Report | Mapping[str, Report]

_BINS = 12
_UNITS = {"reg_energy": "px", "coverage_90": "share"}
_UNITS |= dict.fromkeys(("cls_nll", "reg_nll", "reg_entropy"), "nats")


def plot_format(path: PathLike) -> str:
    """Return the format that a plot's name asks for, which is PNG if it has no extension."""
    extension = Path(path).suffix.lower().removeprefix(".") or "png"
    if extension not in ("png", "svg", "pdf", "eps", "jpg", "jpeg"):
        raise InputError(f"{path}: a plot's name must end in .png, .svg, .pdf, .eps or .jpg.")
    return extension


def save(figure: Figure, path: PathLike) -> None:
    """Write a figure, marked as probdet's so that a later plot may replace it."""
    extension, encoded = plot_format(path), io.BytesIO()
    mark: dict[str, Any] = {"metadata": {"Creator": file_kinds.PLOT_CREATOR}}
    if extension in ("jpg", "jpeg"):
        mark = {"pil_kwargs": {"comment": file_kinds.PLOT_CREATOR}}
    figure.savefig(encoded, format=extension, dpi=150, **mark)
    write_bytes(path, encoded.getvalue(), file_kinds.PLOT)


def _each(reports: Reports) -> Iterator[tuple[Report, dict[str, Any]]]:
    named = {"": reports} if isinstance(reports, Report) else reports
    return ((report, line_style(index, name)) for index, (name, report) in enumerate(named.items()))


def _binned(x: np.ndarray, y: np.ndarray) -> list[tuple[np.ndarray, np.ndarray]]:
    """Runs of equal length along x."""
    rows = np.flatnonzero(np.isfinite(x) & np.isfinite(y))
    parts = np.array_split(rows[np.argsort(x[rows])], np.clip(len(rows) // 10, 1, _BINS))
    return [(x[part], y[part]) for part in parts if len(part)]


def class_reliability(reports: Reports) -> Figure:
    """Whether kept detections are right as often as their scores say."""
    figure, axes = new_plot("Class reliability", "score (probability)", "share that is correct")
    for report, style in _each(reports):
        found = detection_results(report)
        score = report.details.kept.score[found["detection"]]
        correct = (found["partition"] == "true_positive") & ~found["wrong_class"]
        if len(counted := score[found["partition"] != "ignored"]):
            axes.plot(*equal_mass_bins(np.sort(counted), score[correct])[1:], **style)
    return finished(figure, axes, (0, 1))


def box_reliability(reports: Reports) -> Figure:
    """How many true boxes the 4-D regions hold: the Gaussian's own, and any calibrated ones."""
    figure, axes = new_plot(
        "Box reliability", "stated share of a region", "share of true boxes inside"
    )
    radius = np.linspace(0, 4.5, 46)
    stated = 1 - np.exp(-(radius**2) / 2) * (1 + radius**2 / 2)  # chi with 4 degrees of freedom
    for report, style in _each(reports):
        if report.matched["coverage_90"] is None:
            continue
        distance = np.sort(report.details.scores["mahalanobis"][report.details.on_object])
        inside = distance.searchsorted(radius, "right") / len(distance)
        axes.plot(stated, inside, markevery=4, **relabelled(style, "Gaussian radii"))
        if report.regions_calibrated:
            held = distance.searchsorted(report.region_radii, "right") / len(distance)
            stars = relabelled(style, "calibrated radii", marker="*", markersize=12)
            axes.plot(distributions.REGION_LEVELS, held, linestyle="", **stars)
    return finished(figure, axes, (0, 1))


def entropy_by_partition(reports: Reports) -> Figure:
    """Quartiles, with whiskers at 5% and 95%. Worse detections should be less sure."""
    figure, axes = new_plot("Entropy by partition", "", "box entropy (nats)")
    styled = list(_each(reports))
    for index, (report, style) in enumerate(styled):
        found = detection_results(report)
        for place, name in enumerate(PARTITIONS):
            values = found["entropy"][(found["partition"] == name) & np.isfinite(found["entropy"])]
            if len(values):
                x = place + 0.6 * (index - (len(styled) - 1) / 2) / len(styled)
                low, first, median, third, high = np.quantile(values, [0.05, 0.25, 0.5, 0.75, 0.95])
                axes.vlines([x, x], [low, first], [high, third], style["color"], linewidths=[1, 9])
                axes.plot(x, median, markerfacecolor="white", linestyle="", **style)
                style["label"] = None
    axes.set_xticks(range(len(PARTITIONS)), [name.replace("_", "\n") for name in PARTITIONS])
    axes.set_xlim(-0.5, len(PARTITIONS) - 0.5)
    return finished(figure, axes)


def entropy_against_iou(reports: Reports) -> Figure:
    """The median and quartiles."""
    figure, axes = new_plot(
        "Entropy against IoU", "IoU with the nearest object", "box entropy (nats)"
    )
    for report, style in _each(reports):
        found = detection_results(report)
        rows = found["object"] >= 0
        if bins := _binned(found["iou"][rows], found["entropy"][rows]):
            x = [np.median(iou) for iou, _ in bins]
            low, median, high = np.array([np.quantile(y, [0.25, 0.5, 0.75]) for _, y in bins]).T
            axes.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=0)
            axes.plot(x, median, **style)
    return finished(figure, axes)


def error_against_sigma(reports: Reports) -> Figure:
    """For a Gaussian, the 68% point of the absolute error equals sigma."""
    figure, axes = new_plot(
        "Error against sigma", "predicted sigma of an edge (px)", "error that 68% stay within (px)"
    )
    for report, style in _each(reports):
        kept, matches = report.details.kept, report.details.matches[report.details.on_object]
        if kept.covariance is None:
            continue
        sigma = np.sqrt(kept.covariance.diagonal(0, 1, 2)[matches.detection].clip(min=0))
        if bins := _binned(sigma[sigma > 0], abs(residuals(kept, matches))[sigma > 0]):
            axes.loglog(
                [np.median(x) for x, _ in bins], [np.quantile(y, 0.6827) for _, y in bins], **style
            )
            plain_ticks(axes.xaxis, axes.yaxis)
    return finished(figure, axes, axes.get_xlim())


def severity_curves(sweep: Sweep) -> Figure:
    figure = Figure((10, 5), layout="constrained")
    for index, (name, values) in enumerate(sweep.curves().items(), 1):
        unit = _UNITS.get(name, "0 to 1")
        _, axes = new_plot(
            LABELS.get(name, name), "severity (0 is clean)", unit, figure, (2, 4, index)
        )
        axes.plot(list(sweep.reports), np.array(values, float), **line_style(0, ""))
        axes.set_xticks(list(sweep.reports))
    return figure


def risk_coverage(report: "RiskReport") -> Figure:
    figure, axes = new_plot(
        "Risk against coverage", "share of detections accepted", "share of those that is wrong"
    )
    for index, name in enumerate(name for name in report.orders if name != "difference"):
        points = report.orders[name]["risk"]
        value, low, high = np.array([list(point.values()) for point in points]).T
        axes.fill_between(
            report.coverages, low, high, color=COLOURS[index], alpha=0.15, linewidth=0
        )
        axes.plot(report.coverages, value, markevery=5, **line_style(index, f"by {name}"))
    return finished(figure, axes)


def loss_penalties() -> Figure:
    """Each loss's expected value against sigma, above its minimum, for errors from N(0, I)."""
    figure, axes = new_plot(
        "The price of a wrong sigma",
        "predicted sigma / true sigma",
        "extra loss, against that at twice the sigma",
    )
    errors = np.random.default_rng(0).normal(size=(4000, 4))
    errors /= errors.std(0)
    ratios = 2.0 ** np.linspace(-3, 3, 49)
    for index, (name, loss) in enumerate(_PENALTIES.items()):
        mean = np.array([loss(errors, ratio * np.eye(4)).mean() for ratio in ratios])
        extra = mean - mean.min()
        axes.semilogx(
            ratios, extra / np.interp(2, ratios, extra), markevery=4, **line_style(index, name)
        )
    axes.set_ylim(0, 10)
    plain_ticks(axes.xaxis)
    return finished(figure, axes)


_PENALTIES = {
    "energy score": lambda r, factor: distributions.LOSSES["energy"](r, factor, 0 * r),
    "NLL": gaussian.negative_log_likelihood,
    # Without the training loss's divisor, which only scales the gradient.
    "moment matching": lambda r, s: ((s**2 - r[:, :, None] * r[:, None]) ** 2).sum((1, 2)),
}
