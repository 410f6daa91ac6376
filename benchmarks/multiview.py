"""Accuracy and NLL against the number of views, on held-out ETH-80 objects (5 folds).

python benchmarks/multiview.py --data DATA --out output/features
"""

import argparse
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from eth80 import eth80_views, folds

from probdet.evaluation.tables import table
from probdet.multiview import Observer, PairModel
from probdet.multiview.observer import PLANS, WEIGHTS
from probdet.multiview.poses import adjacent
from probdet.multiview.training import fit_pair_model
from probdet.retrieval.features import DEFAULT_NETWORK
from probdet.retrieval.objects import object_index
from probdet.structures import Predictions
from probdet.structures.columns import rows_by_group

VIEWS, FOLDS, STARTS, FIXED_CANDIDATES = 6, 5, 10, 30


class Subject:
    """One held-out object, with its views in the order of `model.poses`."""

    def __init__(self, model: PairModel, views: Predictions) -> None:
        views = views[np.lexsort(views.extras["pose"].T[::-1])]
        self.model, self.features, self.poses = model, views.extras["feature"], views.extras["pose"]
        self.label = model.classes.index(views.class_name[0])
        reduced = model.reduce(self.features)
        a, b = np.indices((len(views),) * 2)
        self.pairs = model.probs(reduced[a], reduced[b], self.poses[a], self.poses[b])

    def outcome(self, beliefs: list[np.ndarray]) -> np.ndarray:
        """(views, 2): whether each belief is right, and its NLL."""
        return np.array(
            [[b.argmax() == self.label, -np.log(max(b[self.label], 1e-12))] for b in beliefs]
        )

    def fused(self, path: list[int], weights: str) -> np.ndarray:
        observer = Observer(self.model, weights)
        return self.outcome([observer.observe(self.features[v], self.poses[v]) for v in path])

    def averaged(self, path: list[int]) -> np.ndarray:
        return self.outcome(
            list(self.pairs[path, path].cumsum(0) / np.arange(1, len(path) + 1)[:, None])
        )

    def cost(self, paths: np.ndarray) -> np.ndarray:
        """Each path's NLL at its end, with equal weights."""
        a, b = np.triu_indices(VIEWS, 1)
        return -np.log(self.pairs[paths[:, a], paths[:, b], self.label].mean(1) + 1e-12)

    def planned(self, start: int, plan: str, times: list[float]) -> list[int]:
        observer, path = Observer(self.model, plan=plan), [start]
        while len(path) < VIEWS:
            began = time.perf_counter()
            observer.observe(self.features[path[-1]], self.poses[path[-1]])
            pose = observer.next_pose(VIEWS - len(path))
            times.append(time.perf_counter() - began)
            path.append(int((self.poses == pose).all(1).argmax()))
        return path


def random_path(start: int, neighbours: np.ndarray, rng: np.random.Generator) -> list[int]:
    path = [start]
    while len(path) < VIEWS:
        options = [view for view in neighbours[path[-1]].tolist() if view not in path]
        path = [*path, int(rng.choice(options))] if options else [start]
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--network", default=DEFAULT_NETWORK)
    args = parser.parse_args()
    views, rng = eth80_views(args.data, args.out, args.network), np.random.default_rng(0)
    fold, subjects, began = folds(views, FOLDS, seed=0), [], time.perf_counter()
    for number in range(FOLDS):
        model, held = fit_pair_model(views[fold != number]), views[fold == number]
        subjects += [
            (number, Subject(model, held[rows]))
            for rows in rows_by_group(object_index(held), 80 // FOLDS)
        ]
    print(f"one fit: {(time.perf_counter() - began) / FOLDS:.1f} s")

    neighbours = adjacent(subjects[0][1].poses)
    candidates = np.array(
        [
            [random_path(v, neighbours, rng) for _ in range(FIXED_CANDIDATES)]
            for v in range(len(neighbours))
        ]
    )
    costs = np.array([[subject.cost(paths) for paths in candidates] for _, subject in subjects])
    results, times = defaultdict(list), list[float]()
    for number, subject in subjects:
        fixed = (
            costs[[other != number for other, _ in subjects]].mean(0).argmin(1)
        )  # on other objects
        for start in rng.choice(len(neighbours), STARTS, replace=False).tolist():
            path = random_path(start, neighbours, rng)
            results["random path, plain averaging"].append(subject.averaged(path))
            for weights in WEIGHTS:
                results[f"random path, {weights} weights"].append(subject.fused(path, weights))
            results["best fixed path, equal weights"].append(
                subject.fused(candidates[start, fixed[start]].tolist(), "equal")
            )
            for plan in PLANS:
                path = subject.planned(start, plan, times)
                for weights in WEIGHTS:
                    results[f"{plan} plan, {weights} weights"].append(subject.fused(path, weights))

    means = {name: np.mean(values, 0) for name, values in results.items()}
    rows = [
        [name, *(f"{100 * right:.1f} / {nll:.3f}" for right, nll in mean)]
        for name, mean in means.items()
    ]
    print(
        table(["Accuracy % / NLL, by views", *map(str, range(1, VIEWS + 1))], rows, markdown=True)
    )
    by_object = (
        np.array(results["random path, equal weights"])
        .reshape(len(subjects), STARTS, VIEWS, 2)
        .mean(1)
    )
    error = by_object[:, -1].std(0) / len(subjects) ** 0.5
    print(f"standard error over objects at {VIEWS} views: {100 * error[0]:.1f} / {error[1]:.3f}")
    median, slow = 1000 * np.quantile(times, [0.5, 0.99])
    print(f"observe and plan: median {median:.1f} ms, 99% within {slow:.1f} ms")


if __name__ == "__main__":
    main()
