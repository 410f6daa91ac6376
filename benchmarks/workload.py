"""Made-up ground truth and detections in COCO's proportions, for benchmarks and tests."""

import numpy as np

from probdet.structures import Classes, GroundTruth, Images, Metadata, Predictions
from probdet.structures.boxes import area
from probdet.structures.columns import concatenated_ranges


def make_workload(
    images: int,
    classes: int = 80,
    objects: float = 7.3,
    detections: int = 100,
    softmax: bool = True,
    seed: int = 0,
) -> tuple[GroundTruth, Predictions]:
    """`objects` and `detections` are per image. Crowded images are larger, as aerial ones are.

    A detection near an object has Gaussian errors with the covariance that it states.
    """
    rng = np.random.default_rng(seed)
    side = round(640 * max(1, objects / 50) ** 0.5)
    frequency = np.cumsum(1 / np.arange(1, classes + 1))

    def boxes(count: int) -> np.ndarray:
        size = np.exp(rng.normal(4, 0.7, (count, 1)) + rng.normal(0, 0.25, (count, 2))).clip(8, 600)
        corner = rng.uniform(0, side - size)
        return np.hstack([corner, corner + size]).round(2)

    def labels(count: int) -> np.ndarray:
        return frequency.searchsorted(rng.uniform(0, frequency[-1], count))

    counts = rng.poisson(objects * rng.gamma(2, 0.5, images) if objects < 100 else objects, images)
    image = np.repeat(np.arange(images), counts)
    box, label = boxes(len(image)), labels(len(image))
    ids = list(range(5, 5 + 3 * images, 3))
    table = Images.of(ids, [f"{i}.jpg" for i in ids], [side] * images, [side] * images)
    names = Classes(tuple(range(1, classes + 1)), tuple(f"class {i}" for i in range(classes)))
    gt = GroundTruth(image, label, box, area(box), rng.random(len(box)) < 0.012, table, names)

    total = images * detections
    owner, slot = concatenated_ranges(
        np.arange(images) * detections, np.minimum(2 * counts, detections)
    )
    source = rng.integers(counts[owner]) + (np.cumsum(counts) - counts)[owner]
    mean, predicted = boxes(total), labels(total)
    mean[slot] = box[source]
    predicted[slot] = np.where(rng.random(len(slot)) < 0.9, label[source], predicted[slot])
    looseness = rng.lognormal(-2.7, 0.6, total)
    factor = np.eye(4) + np.tril(rng.normal(0, 0.3, (total, 4, 4)), -1)
    factor *= (looseness[:, None] * np.tile(mean[:, 2:] - mean[:, :2], 2))[..., None]
    mean += np.einsum("nij,nj->ni", factor, rng.normal(size=(total, 4)))
    mean[:, 2:] = np.maximum(mean[:, 2:], mean[:, :2] + 1)

    logit = rng.normal(-3, 1.2, total)
    logit[slot] += 4.5 - 14 * looseness[slot].clip(max=0.4)
    probs = rng.random((total, classes + softmax), np.float32) * np.float32(0.01 / classes)
    probs[np.arange(total), predicted] = score = (0.02 + 0.96 / (1 + np.exp(-logit))).astype("f4")
    if softmax:
        probs[:, -1] += 1 - probs.sum(1)
    metadata = Metadata(names, "softmax" if softmax else "sigmoid")
    columns = table.id.repeat(detections), predicted + 1, score.astype(float), mean
    return gt, Predictions(*columns, factor @ factor.mT, probs, metadata=metadata)
