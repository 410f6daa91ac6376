"""What a predictor does with any back end, shown with one that needs no network."""

import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import probdet
from probdet.data.sources import find_source
from probdet.distributions import FAMILIES
from probdet.inference import resumable
from probdet.inference.outputs import to_predictions
from probdet.inference.streaming import predict_in_memory
from probdet.structures import Classes, Images, Metadata, Predictions

METADATA = Metadata(Classes((1,), ("spot",)), model="spots")


class Spots:
    """Detects one box, as wide as the image is bright, and none in a black image."""

    precision, activation, sixteen_bit_scaling = "fp32", "sigmoid", "stretch"

    def prepare(self, pixels):
        return float(pixels.max())

    def predict(self, brightness, size, metadata, image_id, file_name):
        image = Images.of([image_id], [file_name], [size[0]], [size[1]])
        box, covariance = np.array([[0, 0, brightness, 9]]), np.eye(4)[None]
        metadata = replace(metadata, images=image)
        spot = Predictions(image.id, np.array([1]), np.ones(1), box, covariance, metadata=metadata)
        return spot if brightness else spot[:0]


def write_images(folder, brightness):
    for index, value in enumerate(brightness):
        Image.new("RGB", (64, 32), (value,) * 3).save(Path(folder) / f"{index:02}.png")
    return find_source([str(folder)], None)


def predict_spots(folder):
    source = write_images(folder, [0, 20])
    resumable.predict_to_file(probdet.Predictor(Spots(), METADATA), source, f"{folder}/p.parquet")


def test_another_back_end_needs_neither_pytorch_nor_detectron2(tmp_path):
    program = (
        "import sys, test_backends, probdet.inference.sweep;"
        "test_backends.predict_spots(sys.argv[1]);"
        "assert not {'torch', 'detectron2'} & set(sys.modules)"
    )
    here = Path(__file__).parent
    program = f"import sys; sys.path[:0] = {[str(here), str(here.parents[1])]!r}; {program}"
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    assert probdet.read_predictions(tmp_path / "p.parquet").mean.tolist() == [[0, 0, 20, 9]]


@pytest.mark.parametrize("suffix", ["parquet", "json"])
@pytest.mark.parametrize("brightness", [[0, 0, 0, 20, 30, 0, 0], [20, 0, 0, 0], [0, 0, 0]])
def test_any_family_passes_through_blocks_with_empty_images(
    brightness, suffix, tmp_path, monkeypatch
):
    from laplace import Laplace

    class ToLaplace:
        def describe(self, metadata):
            return metadata

        def apply(self, predictions):
            if not len(predictions):
                return predictions
            return predictions.with_distribution(Laplace(predictions.mean, predictions.mean + 1))

    monkeypatch.setitem(FAMILIES, "laplace", Laplace)
    monkeypatch.setattr(resumable, "BLOCK", 2)
    source, out = write_images(tmp_path, brightness), tmp_path / f"p.{suffix}"
    predictor = probdet.Predictor(Spots(), METADATA, [ToLaplace()])
    resumable.predict_to_file(predictor, source, out)
    for predictions in (probdet.read_predictions(out), predict_in_memory(predictor, source)):
        assert predictions.mean[:, 2].tolist() == [value for value in brightness if value]
        if any(brightness):
            assert len(predictions.metadata.images) == len(brightness)
            np.testing.assert_array_equal(predictions.distribution.scale, predictions.mean + 1)


def test_instances_are_converted_by_the_names_of_their_fields():
    import torch
    from detectron2.structures import Boxes, Instances

    instances = Instances(
        (4, 4),
        pred_boxes=Boxes(torch.tensor([[0.0, 0, 2, 2]])),
        scores=torch.ones(1),
        pred_classes=torch.zeros(1, dtype=torch.long),
        pred_masks=torch.ones(1, 4, 4),
        pred_epistemic_covar=torch.eye(4)[None],
    )
    assert list(to_predictions(instances, METADATA).extras) == ["epistemic_covar"]
