"""Which detections are right, when they are accepted in a given order."""

import numpy as np

from probdet.data import Aligned
from probdet.evaluation.coco_ap import CocoEvaluation, Verdicts


def verdicts(found: Aligned, priority: np.ndarray) -> Verdicts:
    """COCO's greedy matching at IoU 0.5, by descending `priority` and with no cap per image.

    A detection's verdict then does not depend on how many after it are accepted.
    """
    return CocoEvaluation(found.replace(score=priority), [0.5], limit=max(len(found), 1)).verdicts(
        0.5
    )
