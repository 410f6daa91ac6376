"""An evaluation, detection by detection, for looking at single cases."""

import numpy as np

from probdet.evaluation.matching import DUPLICATE, PARTITIONS
from probdet.evaluation.report import Report
from probdet.evaluation.scores import true_labels

_NAMES = np.array([*PARTITIONS, "ignored", "left_out"], dtype=object)


def findings(report: Report) -> dict[str, np.ndarray]:
    """Columns for the kept detections, at IoU 0.5.

    `row` is the detection's row in the predictions, and `detection` that in `details.kept`.
    """
    _, kept, matches, scores, _ = report.details
    used = matches.partition[:, 0] < len(_NAMES) - 1
    matches, label = matches[used], true_labels(kept, matches)[used]
    partition = matches.partition[:, 0]
    return {
        "row": kept.row[matches.detection],
        "detection": matches.detection,
        "object": matches.object,
        "partition": _NAMES[partition],
        "wrong_class": (partition <= DUPLICATE) & (label != kept.label[matches.detection]),
        "iou": matches.iou,
        "energy_score": scores["reg_energy"][used],
        "nll": scores["reg_nll"][used],
        "entropy": scores["reg_entropy"][used],
    }
