"""Predictions in FiftyOne. Import this before you first use a dataset: it starts a database."""

from probdet.visualization.fiftyone.servers import connect

connect()

from probdet.visualization.fiftyone.datasets import load  # noqa: E402
from probdet.visualization.fiftyone.fields import add_predictions, evaluate  # noqa: E402
from probdet.visualization.fiftyone.reading import read_ground_truth, read_predictions  # noqa: E402

__all__ = ["add_predictions", "evaluate", "load", "read_ground_truth", "read_predictions"]
