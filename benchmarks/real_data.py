"""Further metrics, calibration, hardness and a certificate, on DETR's detections in COCO images.

    python benchmarks/real_data.py DATA

DATA holds coco/annotations/{fit,test}.json and predictions/detr_{fit,test}.json.
"""

import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

from workload import make_workload

import probdet
from probdet.calibration.risk import risk_coverage
from probdet.evaluation import further

SCORE_THRESHOLD = 0.7


def timed(name: str, job: Callable[[], Any], clock: Callable[[], float] = time.perf_counter) -> Any:
    start, result = clock(), job()
    print(f"{name}: {clock() - start:.2f} s")
    return result


def main(data: Path) -> None:
    splits = ("fit", "test")
    fit_gt, gt = (
        probdet.read_ground_truth(data / f"coco/annotations/{s}.json", True) for s in splits
    )
    fit, test = (probdet.read_predictions(data / f"predictions/detr_{s}.json") for s in splits)
    before = probdet.evaluate(gt, test, score_threshold=SCORE_THRESHOLD, metrics=["all"])
    for name in further.METRICS:
        job = partial(further.compute, [name], before.details.everything, before.details.kept)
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

    certificate = timed("\ncertify", partial(probdet.certify, fit_gt, fit, 0.85))
    print(certificate, probdet.evaluate(gt, certificate.apply(test)).further, sep="\n")

    large_gt, large = make_workload(5000)
    calibration = timed(
        "\nfit on 500,000 made-up detections", partial(probdet.Calibration.fit, large_gt, large)
    )
    timed("apply to them", partial(calibration.apply, large))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
