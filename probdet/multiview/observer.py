"""One object, seen view by view: the belief so far, and where to look next."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from probdet.data import Predictions
from probdet.data.columns import groups
from probdet.data.objects import column, features_of, object_index, poses_of
from probdet.errors import InputError, check_choice
from probdet.multiview import planning
from probdet.multiview.fusion import fuse
from probdet.multiview.model import PairModel
from probdet.multiview.poses import adjacent, directions

WEIGHTS = ("equal", "lambda", "predicted")
PLANS = ("predicted", "lambda")
_SAME_VIEW = np.cos(np.radians(3))


class Observer:
    """It knows only the views that it was shown: no label, and nothing of those ahead.

    Args:
        weights: how pairs count: "equal", by "lambda", or by "predicted" quality.
        plan: by "predicted" quality alone, or times "lambda".
        poses: (V, 2), where the camera can go. By default, the poses of training.
    """

    def __init__(
        self,
        model: PairModel,
        weights: str = "predicted",
        plan: str = "predicted",
        poses: ArrayLike | None = None,
    ) -> None:
        check_choice("kind of weights", weights, WEIGHTS)
        check_choice("plan", plan, PLANS)
        self.model, self.weights, self.plan = model, weights, plan
        self.poses = np.array(model.poses if poses is None else poses, float).reshape(-1, 2)
        self._adjacent = model.adjacent if poses is None else adjacent(self.poses)
        self._views: list[np.ndarray] = []
        self._seen: list[np.ndarray] = []

    def observe(self, feature: ArrayLike, pose: ArrayLike | None = None) -> np.ndarray:
        """Add a view's feature (C,) and its (polar, azimuth) if known. Returns the belief."""
        self.add(feature, pose)
        return self.belief

    def add(self, feature: ArrayLike, pose: ArrayLike | None = None) -> None:
        feature, channels = np.ravel(feature), len(self.model.weights["centre"])
        if feature.shape != (channels,) or not np.isfinite(feature).all():
            raise InputError(
                f"A view's feature must be {channels} numbers from {self.model.model}."
            )
        self._seen.append(np.full(2, np.nan) if pose is None else np.array(pose, float).reshape(2))
        self._views.append(self.model.reduce(feature))

    @property
    def belief(self) -> np.ndarray:
        """(K,) over `model.classes`, fused from all pairs of the views so far."""
        if not self._views:
            return np.full(len(self.model.classes), 1 / len(self.model.classes))
        views, seen = np.array(self._views), np.array(self._seen)
        a, b = np.triu_indices(len(views), 1 if len(views) > 1 else 0)
        quality = np.zeros(len(a))
        if self.weights == "lambda":
            quality = self.model.usual_quality(seen[a], seen[b])
        if self.weights == "predicted":
            predicted = self.model.predicted_quality(views[:, None], seen[:, None], seen)
            quality = (predicted[a, b] + predicted[b, a]) / 2
        return fuse(self.model.probs(views[a], views[b], seen[a], seen[b]), quality)

    @property
    def can_plan(self) -> bool:
        return bool(len(self.poses) and self._seen and np.isfinite(self._seen[-1]).all())

    def next_path(self, steps: int = 1) -> np.ndarray:
        """(up to `steps`, 2) adjacent poses to visit; none if all have been seen.

        Take the first, observe, and plan again. It looks at most five steps ahead.
        """
        if not self.can_plan:
            raise InputError(
                "Planning needs the last view's pose, and poses in training or as `poses`."
            )
        views, seen = np.array(self._views)[:, None], np.array(self._seen)[:, None]
        usual = self.model.usual_quality(seen, self.poses) if self.plan == "lambda" else None
        gain = planning.gains(self.model.predicted_quality(views, seen, self.poses), usual)
        closeness = directions(seen[:, 0]) @ directions(self.poses).T
        free, here = ~(closeness > _SAME_VIEW).any(0), closeness[-1].argmax()
        first = np.append(self._adjacent[here], here)
        if not free[first].any():  # hemmed in: go to the nearest view that is left
            first = np.where(free, closeness[-1], -np.inf).argmax(keepdims=True)
        return self.poses[planning.best_path(gain, first, self._adjacent, free, steps)]

    def next_pose(self, steps: int = 1) -> tuple[float, float] | None:
        """The first move of the best path of `steps` moves."""
        return next(map(tuple, self.next_path(steps).tolist()), None)


def recognise(
    model: PairModel,
    views: Predictions,
    weights: str = "predicted",
    plan: str = "predicted",
    steps: int = 1,
) -> list[dict[str, Any]]:
    """For each object of a table: its belief, and a path on from its last view's pose, if any."""
    ids, index = column(views, "object_id", "give a CSV of views"), object_index(views)
    features, poses, results = features_of(views), poses_of(views), []
    for rows in groups(index, index.max(initial=-1) + 1):
        observer = Observer(model, weights, plan)
        for row in rows:
            observer.add(features[row], poses[row])
        belief = observer.belief
        path = observer.next_path(steps).tolist() if observer.can_plan and steps > 0 else []
        results.append(
            {
                "object_id": str(ids[rows[0]]),
                "views": len(rows),
                "class": model.classes[belief.argmax()],
                "belief": belief.tolist(),
                "path": path,
            }
        )
    return results
