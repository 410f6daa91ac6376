"""How all plots look."""

from typing import Any

from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from probdet.visualization.regions import COLOURS

_MARKERS = "os^Dv<>P"


def new_plot(
    title: str, x: str, y: str, figure: Figure | None = None, place: Any = (1, 1, 1)
) -> tuple[Figure, Axes]:
    figure = figure or Figure((4.8, 3.7), layout="constrained")
    axes = figure.add_subplot(*place, title=title, xlabel=x, ylabel=y)
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.2)
    return figure, axes


def line_style(index: int, name: str) -> dict[str, Any]:
    """A marker as well as a colour. Dollar signs in a name are not mathematics."""
    label = " " + name.replace("$", r"\$") if name else None
    return {
        "color": COLOURS[index % 8],
        "marker": _MARKERS[index % 8],
        "markersize": 4,
        "label": label,
    }


def relabelled(style: dict[str, Any], label: str, **changes: Any) -> dict[str, Any]:
    return style | {"label": f"{style['label'] or ''} {label}", **changes}


def finished(figure: Figure, axes: Axes, ideal: tuple[float, float] | None = None) -> Figure:
    if not axes.has_data():
        axes.text(0.5, 0.5, "nothing to plot", ha="center", transform=axes.transAxes)
    elif ideal:
        axes.plot(ideal, ideal, "--", color="grey", linewidth=1, label=" ideal", zorder=1)
    if axes.get_legend_handles_labels()[0]:
        axes.legend(frameon=False, fontsize="small")
    return figure


def plain_ticks(*axes: Axis) -> None:
    for axis in axes:
        axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        axis.set_major_formatter(ticker.FormatStrFormatter("%g"))
        axis.set_minor_formatter(ticker.NullFormatter())
