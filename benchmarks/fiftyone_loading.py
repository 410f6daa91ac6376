"""Loading predictions into FiftyOne, against `Detection` objects and `add_samples`."""

from timing import median_seconds
from workload import make_workload

from probdet.structures import GroundTruth, Predictions
from probdet.visualization.fiftyone import add_predictions

# isort: split
# Only now is there a database.
import fiftyone as fo


def samples(gt: GroundTruth) -> list[fo.Sample]:
    return [
        fo.Sample(name, image_id=image_id, metadata=fo.ImageMetadata(width=width, height=height))
        for image_id, name, width, height in zip(*gt.images.to_lists().values(), strict=True)
    ]


def load_with_probdet(gt: GroundTruth, predictions: Predictions) -> fo.Dataset:
    """Load the detections, and also compute their fields and write the overlay and views."""
    dataset = fo.Dataset()
    dataset.add_samples(samples(gt), progress=False)
    add_predictions(dataset, predictions)
    return dataset


def load_with_add_samples(gt: GroundTruth, fields: list[list[dict]]) -> None:
    made = samples(gt)
    for sample, labels in zip(made, fields, strict=True):
        sample["predictions"] = fo.Detections(
            detections=[fo.Detection(**values) for values in labels]
        )
    fo.Dataset().add_samples(made, progress=False)


def compare(images: int) -> None:
    gt, predictions = make_workload(images)
    stored = load_with_probdet(gt, predictions).values("predictions.detections")
    fields = [
        [{k: v for k, v in label.to_dict().items() if k[0] != "_"} for label in labels]
        for labels in stored
    ]
    jobs = {
        "add_samples": lambda: load_with_add_samples(gt, fields),
        "probdet": lambda: load_with_probdet(gt, predictions),
    }
    seconds = median_seconds(jobs, repeats=1)
    rates = ", ".join(f"{name} {len(predictions) / value:.0f}/s" for name, value in seconds.items())
    ratio = seconds["add_samples"] / seconds["probdet"]
    print(f"{len(predictions)} detections: {rates}; {ratio:.1f}x")


if __name__ == "__main__":
    compare(10)
    compare(150)
