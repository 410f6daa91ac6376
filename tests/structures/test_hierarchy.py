"""Questions about a class hierarchy, against sets that are built one box at a time."""

from collections import Counter

import numpy as np
import pytest
from workload import make_workload

from probdet.structures import hierarchy
from probdet.structures.ground_truth import DatasetRules, VerifiedLabels

IMAGES, CLASSES = 12, 15


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("asked", [0, 3, 150])
def test_objects_and_labels_pass_along_the_hierarchy(seed, asked, monkeypatch):
    monkeypatch.setattr(hierarchy, "_ROWS_PER_BLOCK", 7)
    rng = np.random.default_rng(seed)

    def pairs(count):
        return rng.integers(IMAGES, size=count), rng.integers(CLASSES, size=count)

    def lineage(label):
        return {label}.union(*map(lineage, parents[label]))

    parents = tuple(tuple(np.flatnonzero(rng.random(k) < 0.15).tolist()) for k in range(CLASSES))
    labels = VerifiedLabels(*pairs(30), rng.random(30) < 0.5)
    gt = make_workload(IMAGES, CLASSES, objects=3, seed=seed)[0].replace(
        parents=parents, verified=labels, rules=DatasetRules(verified_classes_only=True)
    )
    copies = [(gt.image[r], k, *gt.box[r]) for r in range(len(gt)) for k in lineage(gt.label[r])]
    counts = Counter(copy[1] for copy in copies)
    assert hierarchy.count_by_class(gt).tolist() == [counts[k] for k in range(CLASSES)]

    image, label = pairs(asked)
    questions = list(zip(image, label, strict=True))
    sought = hierarchy.objects_sought(gt, image, label)
    assert Counter(zip(sought.image, sought.label, *sought.box.T, strict=True)) == Counter(
        copy for copy in copies if copy[:2] in questions
    )

    known = {copy[:2] for copy in copies}
    for row, labelled, present in zip(labels.image, labels.label, labels.present, strict=True):
        below = [k for k in range(CLASSES) if labelled in lineage(k)]
        known |= {(row, k) for k in (lineage(labelled) if present else below)}
    expected = [question in known for question in questions]
    assert hierarchy.is_verified(gt, image, label).tolist() == expected
