import numpy as np
import pytest
from workload import make_workload

from probdet.calibration.recalibration.inputs import InputSettings


@pytest.mark.parametrize("count", [0, 1, 40, 900])
def test_a_detection_is_described_alike_whichever_others_are(count):
    gt, predictions = make_workload(30, classes=3)
    settings = InputSettings.fit(predictions, gt.images)
    detections = settings.detections(predictions, gt.classes)
    rows = np.sort(np.random.default_rng(0).choice(len(predictions), count, replace=False))
    everything, all_inputs = settings.read(detections)
    some, inputs = settings.read(detections, rows)
    np.testing.assert_array_equal(some.image_size, everything.image_size[rows])
    np.testing.assert_allclose(inputs, all_inputs[..., rows], atol=1e-5)
