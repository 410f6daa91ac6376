"""Further metrics, calibration, hardness and certificates, on DETR's detections in COCO images.

    python benchmarks/real_data.py DATA

DATA holds coco/annotations/{fit,test}.json and predictions/detr_{fit,test}.json. For three more
detectors' certificates it holds coco_val/{fit,test}.json and
coco_val/results/NAME_{fit,test}.json.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import probdet
from probdet.calibration.risk import risk_coverage
from probdet.evaluation import metrics

SCORE_THRESHOLD = 0.7


def timed(name: str, job: Callable[[], Any], clock: Callable[[], float] = time.perf_counter) -> Any:
    start, result = clock(), job()
    print(f"{name}: {clock() - start:.2f} s")
    return result


def certificates(
    detector: str,
    fit_gt: probdet.GroundTruth,
    fit: probdet.Predictions,
    test_gt: probdet.GroundTruth,
    test: probdet.Predictions,
) -> None:
    """Certify on `fit` with and without a target, and print how the claims turn out on `test`."""
    for target in (None, 0.85, 0.9):
        job = partial(probdet.certify, fit_gt, fit, target)
        certificate = timed(f"\ncertify {detector}, target {target}", job)
        print(
            f"guaranteed {certificate.target_precision}, cap {certificate.cap},",
            f"{len(certificate.category_ids)} classes,",
            probdet.evaluate(test_gt, certificate.apply(test)).further["certificate"],
        )


def main(data: Path) -> None:
    splits = ("fit", "test")
    fit_gt, gt = (
        probdet.read_ground_truth(data / f"coco/annotations/{s}.json", True) for s in splits
    )
    fit, test = (probdet.read_predictions(data / f"predictions/detr_{s}.json") for s in splits)
    before = probdet.evaluate(gt, test, score_threshold=SCORE_THRESHOLD, metrics=["all"])
    for name in metrics.METRICS:
        job = partial(metrics.compute, [name], before.details.everything, before.details.kept)
        print(" ", timed(f"{name}, processor time", job, time.process_time)[0])
    print("uncalibrated", before.ap["AP"], before.matched)

    for name, drop in (("with covariances", {}), ("plain", {"covariance": None, "probs": None})):
        calibration = timed(
            f"\nfit, {name}", partial(probdet.Calibration.fit, fit_gt, fit.replace(**drop))
        )
        calibrated = calibration.apply(test.replace(**drop))
        confident = calibrated[test.score >= SCORE_THRESHOLD]
        report = probdet.evaluate(gt, confident, score_threshold=0, metrics=["laece"])
        print(
            calibration,
            report.matched,
            report.further,
            probdet.evaluate(gt, calibrated).ap["AP"],
            sep="\n",
        )
        print(risk_coverage(gt, calibrated, 0.85))

    certificates("DETR", fit_gt, fit, gt, test)
    halves = [probdet.read_ground_truth(data / f"coco_val/{s}.json") for s in splits]
    for detector in ("retinanet", "faster_rcnn", "yolo"):
        results = [
            probdet.read_predictions(data / f"coco_val/results/{detector}_{s}.json") for s in splits
        ]
        certificates(detector, halves[0], results[0], halves[1], results[1])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
