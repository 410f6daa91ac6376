"""Predictions with a mixture on each edge keep it in files, and damaged ones are refused."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import probdet
from probdet.distributions import EdgeMixture
from probdet.errors import InputError

ROWS = 5
SUFFIXES = [".json", ".parquet"]


@pytest.fixture
def predictions():
    rng, shape = np.random.default_rng(0), (ROWS, 2, 4, 3)
    boxes = rng.uniform(0, 50, (ROWS, 4)) + [0, 0, 60, 60]
    mixture = EdgeMixture(
        boxes,
        rng.dirichlet(np.ones(2), ROWS),
        rng.dirichlet(np.ones(3), shape[:3]),
        rng.normal(0, 3, shape),
        rng.lognormal(0.5, 0.8, shape),
        np.tile([0.8, 0.96, 0.98], (ROWS, 1)),
    )
    ids = np.arange(ROWS)
    return probdet.Predictions(ids, ids, rng.random(ROWS), boxes).with_distribution(mixture)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("rows", [slice(None), [3, 1], [2]])
def test_a_mixture_survives_slicing_and_files(predictions, rows, suffix, tmp_path):
    probdet.write_predictions(predictions[rows], tmp_path / f"p{suffix}")
    loaded = probdet.read_predictions(tmp_path / f"p{suffix}")
    assert loaded.metadata.to_dict()["version"] == 2
    for name, column in predictions.extras.items():
        np.testing.assert_array_equal(loaded.extras[name], column[rows])
    true_boxes = predictions.mean + 2
    np.testing.assert_allclose(
        loaded.distribution.energy_score(true_boxes[rows]),
        predictions.distribution.energy_score(true_boxes)[rows],
        rtol=1e-5,
    )


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_no_detections(predictions, suffix, tmp_path):
    assert len(predictions[:0].distribution) == 0
    probdet.write_predictions(predictions[:0], tmp_path / f"empty{suffix}")
    empty = probdet.read_predictions(tmp_path / f"empty{suffix}")
    assert len(empty) == 0
    probdet.write_predictions([empty, predictions], tmp_path / f"joined{suffix}")
    joined = probdet.read_predictions(tmp_path / f"joined{suffix}")
    np.testing.assert_array_equal(joined.distribution.sigma, predictions.distribution.sigma)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("sigma", 0),
        ("sigma", np.inf),
        ("shift", np.nan),
        ("weight", 0.5),
        ("regime_weight", -1),
        ("edge_levels", 0.9),
    ],
)
def test_a_damaged_value_is_named_by_its_record(predictions, name, value, suffix, tmp_path):
    predictions.extras[f"mixture_{name}"][3] = value
    probdet.write_predictions(predictions, tmp_path / f"p{suffix}")
    with pytest.raises(InputError, match="record 3: its edge_mixture columns"):
        probdet.read_predictions(tmp_path / f"p{suffix}")


@pytest.mark.parametrize("name", [*sorted(EdgeMixture.required_columns()), "bbox_covar"])
@pytest.mark.parametrize("damage", ["dropped", "scalar", "text"])
def test_a_damaged_parquet_column_is_refused(predictions, name, damage, tmp_path):
    path = tmp_path / "p.parquet"
    probdet.write_predictions(predictions, path)
    table = pq.read_table(path).drop_columns(name)
    if damage != "dropped":
        table = table.append_column(name, pa.array([1.0 if damage == "scalar" else "x"] * ROWS))
    pq.write_table(table, path)
    with pytest.raises(InputError, match=r"p\.parquet"):
        probdet.read_predictions(path)


def test_a_json_record_without_its_mixture_is_refused(predictions, write, tmp_path):
    probdet.write_predictions(predictions, tmp_path / "p.json")
    records = json.loads((tmp_path / "p.json").read_text())
    del records[2]["mixture_shift"]
    with pytest.raises(InputError, match="record 2: mixture_shift is missing"):
        probdet.read_predictions(write("p.json", records))
