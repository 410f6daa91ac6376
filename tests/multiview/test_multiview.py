import itertools
import json

import numpy as np
import pytest

import probdet
from probdet.multiview import Observer, quality_weights
from probdet.multiview.observer import PLANS, WEIGHTS, recognise
from probdet.multiview.poses import adjacent
from probdet.multiview.quality import best_path, fuse, gains
from probdet.multiview.training import fit_pair_model
from probdet.structures import Metadata, Predictions

POSES = np.array(
    [(polar, azimuth) for polar in (30, 60, 90) for azimuth in range(0, 360, 45)], float
)


def views(count, seed):
    """The class shows only from above."""
    rng, index = np.random.default_rng(seed), np.arange(count).repeat(len(POSES))
    pose = np.tile(POSES, (count, 1))
    features = rng.normal(size=(len(index), 16)) + 4 * np.eye(16)[index % 3] * (pose[:, :1] == 30)
    extras = {"feature": features.astype("f4"), "object_id": index, "pose": pose}
    return Predictions(
        index,
        index % 3,
        np.ones(len(index)),
        np.zeros((len(index), 4)),
        extras=extras,
        metadata=Metadata(),
    )


@pytest.fixture(scope="module")
def model():
    return fit_pair_model(views(60, 0))


@pytest.mark.parametrize(
    ("qualities", "weights"),
    [([-2, -1.2, -0.6], [0.6, 1.4, 2]), ([0, 0], [1, 1]), ([3, -1], [1, 0]), ([-2], [2]), ([], [])],
)
def test_quality_weights(qualities, weights):
    np.testing.assert_allclose(quality_weights(qualities), weights)


def test_fusion_by_predicted_quality():
    np.testing.assert_allclose(fuse(np.eye(3), [-10, -1, -10]), np.array([1, 10, 1]) / 12)


def test_planning_with_lambda_prefers_quality_where_poses_count():
    # Two candidate views, seen from three. After c(), h is [3, 3, 3] and [1, 10, 1].
    predicted = np.array([[3, 1], [3, 10], [3, 1]]) - 11.0
    usual = np.array([[0.4] * 2, [0.2] * 2, [0.4] * 2]) - 0.6
    np.testing.assert_allclose(gains(predicted), [9, 12])
    np.testing.assert_allclose(gains(predicted, usual), [3, 2.8])


@pytest.mark.parametrize("seed", range(5))
def test_the_best_path_equals_enumeration(seed):
    rng, neighbours = np.random.default_rng(seed), adjacent(POSES)
    gain, free = rng.random(len(POSES)), rng.random(len(POSES)) < 0.8
    paths = [
        p
        for p in itertools.permutations(np.flatnonzero(free), 3)
        if all(b in neighbours[a] for a, b in itertools.pairwise([0, *p]))
    ]
    found = best_path(gain, neighbours[0], neighbours, free, 3)
    assert tuple(found) in paths
    assert gain[found].sum() == pytest.approx(max(gain[list(p)].sum() for p in paths))


@pytest.mark.parametrize("plan", PLANS)
@pytest.mark.parametrize("weights", WEIGHTS)
def test_the_planner_heads_for_the_telling_views(plan, weights, model):
    features, right = views(30, 1).extras["feature"].reshape(30, len(POSES), -1), []
    for index, own in enumerate(features):
        observer, pose = Observer(model, weights, plan), (90, 0)
        for left in (4, 3, 2, 1):
            belief = observer.observe(own[(pose == POSES).all(1)], pose)
            pose = observer.next_pose(left)
        right.append(belief.argmax() == index % 3)
    assert np.mean(right) > 0.85


@pytest.mark.parametrize("plan", PLANS)
def test_labels_and_unseen_views_cannot_change_a_move(plan, model):
    def move(table):
        return recognise(model, table[[20, 13]], plan=plan, steps=3)[0]["path"]

    table, other = views(1, 2), views(1, 3)
    other.extras["feature"][[20, 13]] = table.extras["feature"][[20, 13]]
    assert move(table) == move(other.replace(category_id=other.category_id + 1))
    assert not {(90, 180), (60, 225)} & set(map(tuple, move(table)))


def test_one_view_no_poses_and_nothing_left(model):
    features = views(1, 4).extras["feature"]
    observer = Observer(model, "lambda")
    assert observer.observe(features[0]).argmax() == 0
    assert observer.observe(features[1]).sum() == pytest.approx(1)
    with pytest.raises(probdet.InputError, match="needs the last view's pose"):
        observer.next_pose()
    for feature, pose in zip(features, POSES, strict=True):
        observer.add(feature, pose)
    assert observer.next_pose() is None


def test_from_the_command_line(data, write, probdet_cli, tmp_path):
    def table(name, objects, header, step=4):
        files = [
            file
            for folder in objects
            for file in sorted((data / "eth80" / folder).iterdir())[::step]
        ]
        rows = (
            ",".join(
                [str(f.relative_to(data)), *f.stem.split("-"), f.parts[-3]][: header.count(",") + 1]
            )
            for f in files
        )
        return write(name, "\n".join([header, *rows]))

    # The cup is a class with one example.
    train = table(
        "train.csv",
        ["apple/apple1", "apple/apple2", "car/car1", "car/car2", "cup/cup1"],
        "image,object_id,polar,azimuth,label",
    )
    model, images = tmp_path / "m.json", ["--images", data]
    probdet_cli(
        "multiview", "fit", train, *images, "--out", model, "--network", "timm/resnet18.a1_in1k"
    )
    for header, steps in (("image,object_id,polar,azimuth", 2), ("image,object_id", 0)):
        held = table("held.csv", ["apple/apple3", "car/car3"], header, step=8)
        probdet_cli(
            "multiview", "fuse", model, held, *images, "--steps", 2, "--json", tmp_path / "r.json"
        )
        results = json.loads((tmp_path / "r.json").read_text())["objects"]
        assert [(r["class"], len(r["path"])) for r in results] == [("apple", steps), ("car", steps)]
    assert "no object 'pear1'" in probdet_cli(
        "multiview", "fuse", model, held, *images, "--object-id", "pear1", status=2
    )
    fit = ["multiview", "fit", held, *images, "--out", model, "--network", "timm/resnet18.a1_in1k"]
    assert "needs a label" in probdet_cli(*fit, status=2)
