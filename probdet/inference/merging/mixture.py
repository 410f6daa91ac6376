"""Several runs on one image, of an ensemble or with dropout, as one set of detections."""

from collections.abc import Sequence

import numpy as np

from probdet.structures import Predictions
from probdet.structures.boxes import iou

CLUSTER_IOU = 0.5


def mix(runs: Sequence[Predictions]) -> Predictions:
    """Cluster the runs' boxes by object, and give each cluster the moments of its mixture.

    The covariance is the sum of two extra columns: `aleatoric_covar`, the mean of the members'
    covariances, and `epistemic_covar`, the covariance of their means.

    Args:
        runs: the detections of each run on the same image, with class vectors.

    Returns:
        One detection for each cluster, best first.
    """
    pooled = Predictions.concatenate(runs)
    run = np.repeat(np.arange(len(runs)), [len(detections) for detections in runs])
    # Sorting by content makes the result independent of the order of the runs.
    order = np.lexsort((*pooled.mean.T, pooled.category_id, -pooled.score))
    pooled = pooled[order]
    seeds, cluster = _clusters(pooled, run[order])

    member = (cluster == np.arange(len(seeds))[:, None]).astype(float)
    size = member.sum(1)
    share = member / size[:, None]
    mean = share @ pooled.mean
    offset = pooled.mean - mean[cluster]
    epistemic = np.tensordot(share, offset[:, :, None] * offset[:, None, :], 1)
    aleatoric = np.zeros_like(epistemic)
    if pooled.covariance is not None:
        aleatoric = np.tensordot(share, pooled.covariance, 1)

    # A run that missed the object votes for background.
    assert pooled.probs is not None
    probs = member @ pooled.probs / len(runs)
    if pooled.metadata.activation == "softmax":
        probs[:, -1] += 1 - size / len(runs)
    best = pooled[seeds]
    mixed = best.replace(
        score=member @ pooled.score / len(runs),
        probs=probs.astype(np.float32),
        mean=mean,
        covariance=aleatoric + epistemic,
        extras={**best.extras, "aleatoric_covar": aleatoric, "epistemic_covar": epistemic},
    )
    return mixed[np.argsort(-mixed.score, kind="stable")]


def _clusters(boxes: Predictions, run: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Let the best free box take the closest free box of its class from each other run.

    Args:
        boxes: N detections, best first.
        run: (N,) the run that each comes from.

    Returns:
        The row of each cluster's best box, and (N,) the cluster of each box.
    """
    cluster, seeds = np.full(len(boxes), -1), list[int]()
    for seed in range(len(boxes)):
        if cluster[seed] >= 0:
            continue
        same_class = boxes.category_id == boxes.category_id[seed]
        free = np.flatnonzero((cluster < 0) & same_class & (run != run[seed]))
        overlap = iou(boxes.mean[seed], boxes.mean[free])
        near = free[np.argsort(-overlap, kind="stable")[: (overlap >= CLUSTER_IOU).sum()]]
        nearest_of_each_run = near[np.unique(run[near], return_index=True)[1]]
        cluster[[seed, *nearest_of_each_run]] = len(seeds)
        seeds.append(seed)
    return np.array(seeds, dtype=int), cluster
