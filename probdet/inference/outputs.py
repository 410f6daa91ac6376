"""From Detectron2's `Instances` to `Predictions`."""

from dataclasses import replace

import numpy as np
from detectron2.structures import Instances

from probdet.structures import Images, Metadata, Predictions
from probdet.structures.columns import Id

_STANDARD = ("pred_boxes", "scores", "pred_classes", "pred_probs", "pred_covariances")


def to_predictions(
    instances: Instances, metadata: Metadata, image_id: Id = 0, file_name: str = ""
) -> Predictions:
    """One image's detections. Stock detectors' instances, which have only boxes, work too."""
    assert metadata.classes is not None
    fields = {k: getattr(v, "tensor", v).cpu().numpy() for k, v in instances.get_fields().items()}
    boxes, score, label, probs, covariance = (fields.pop(name, None) for name in _STANDARD)
    height, width = instances.image_size
    image = Images.of([image_id], [file_name], [width], [height])
    if covariance is not None:
        covariance = (covariance.astype(np.float64) + covariance.mT) / 2
    return Predictions(
        image_id=image.id.repeat(len(score)),
        category_id=metadata.classes.id_column[label],
        score=score.astype(np.float64),
        mean=boxes.astype(np.float64),
        covariance=covariance,
        probs=probs,
        extras={k.removeprefix("pred_"): v for k, v in fields.items() if v.ndim <= 2},
        metadata=replace(metadata, images=image),
    )


def join_predictions(parts: list[Predictions]) -> Predictions:
    """Predictions on different images as one."""
    metadata = Metadata.joined([part.metadata for part in parts])
    return Predictions.concatenate(parts).replace(metadata=metadata)
