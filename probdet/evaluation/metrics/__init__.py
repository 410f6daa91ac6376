"""Metrics computed on request. Each module's `compute(everything, kept)` gives sections."""

from collections.abc import Sequence
from importlib import import_module
from typing import Any

from probdet.errors import check_choice
from probdet.structures import AlignedDetections

# Each metric's module, and whether it needs class vectors and covariances.
METRICS = {
    "olrp": ("lrp", False),
    "laece": ("score_calibration", False),
    "pdq": ("pdq", True),
    "pmb_nll": ("pmb_nll", True),
}
_ALIASES = dict.fromkeys(("laece0", "laace0", "laace", "dece", "d_ece"), "laece")


def chosen(names: Sequence[str]) -> list[str]:
    given = [names] if isinstance(names, str) else names
    given = [name.lower().replace("-", "_") for name in given]
    given = [_ALIASES.get(name, name) for name in given]
    for name in given:
        check_choice("metric", name, (*METRICS, "all"))
    return [name for name in METRICS if name in given or "all" in given]


def compute(
    names: list[str], everything: AlignedDetections, kept: AlignedDetections
) -> tuple[dict[str, Any], list[str]]:
    """The sections, and a note for each metric that these predictions do not allow."""
    sections: dict[str, Any] = {}
    notes = []
    for name in names:
        module, probabilistic = METRICS[name]
        try:
            if probabilistic and (everything.probs is None or everything.covariance is None):
                raise Undefined("it needs cls_prob and bbox_covar")
            sections |= import_module(f"{__name__}.{module}").compute(everything, kept)
        except Undefined as reason:
            sections[name] = {name: None}
            notes.append(f"{name} is null: {reason}.")
    return sections, notes


class Undefined(Exception):
    """The predictions lack what a metric needs."""
