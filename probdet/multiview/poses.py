"""A pose is the camera's (polar, azimuth) in degrees, seen from the object; polar 0 is above.

Only differences of azimuth are used, since which way the object faces is not known.
"""

import numpy as np

MOVE_CHANNELS = 6
RELATIVE_POSES = 36  # 6 turns of azimuth, by 6 pairs of elevations; one more stands for unknown

_NEIGHBOURS = 6


def directions(poses: np.ndarray) -> np.ndarray:
    """Return the (..., 3) unit vectors from the object to the camera at (..., 2) poses."""
    polar, azimuth = np.moveaxis(np.radians(poses), -1, 0)
    return np.stack(
        [np.sin(polar) * np.cos(azimuth), np.sin(polar) * np.sin(azimuth), np.cos(polar)], -1
    )


def move_features(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return (..., MOVE_CHANNELS) features of moves between poses, all 0 if a pose is NaN."""
    a, b = np.broadcast_arrays(directions(start), directions(end))
    cosine = (a * b).sum(-1)
    heights = a[..., 2], b[..., 2]
    columns = [np.ones_like(cosine), cosine, cosine**2, *heights, heights[0] * heights[1]]
    return np.where(np.isfinite(cosine)[..., None], np.stack(columns, -1), 0)


def relative_pose(start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """Return the bin of each move, the same both ways, or `RELATIVE_POSES` if a pose is NaN."""
    turn = abs((start[..., 1] - end[..., 1] + 180) % 360 - 180)
    bands = [np.floor(pose[..., 0] / 37).clip(0, 2) for pose in (start, end)]
    low, high = np.minimum(*bands), np.maximum(*bands)
    number = np.floor(turn / 30).clip(max=5) * 6 + high * (high + 1) / 2 + low
    return np.nan_to_num(number, nan=RELATIVE_POSES).astype(int)


def adjacent(poses: np.ndarray) -> np.ndarray:
    """Return the (V, up to 6) indices of the nearest other poses to each of (V, 2) poses."""
    similarity = directions(poses) @ directions(poses).T
    np.fill_diagonal(similarity, -np.inf)
    return np.argsort(-similarity.round(9), 1, kind="stable")[:, : min(_NEIGHBOURS, len(poses) - 1)]
