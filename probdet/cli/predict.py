"""Detect objects, each with a Gaussian box and a class vector.

An interrupted run goes on where it stopped when the same command is given again.

examples:
  probdet predict detr-r50 photo.jpg
  probdet predict output/run test.json --images images/ --out predictions.parquet
"""

from argparse import ArgumentParser, Namespace
from functools import partial
from typing import TYPE_CHECKING

from probdet.cli import options

if TYPE_CHECKING:
    from probdet.data import Predictions


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=options.MODEL_HELP)
    parser.add_argument(
        "source", nargs="+", metavar="SOURCE", help="images, a folder or annotations"
    )
    parser.add_argument("--out", metavar="F", help=".parquet or .json (default: print a table)")
    options.add_score_threshold(parser, "keep all with --out, and print those from 0.5")
    options.add_images(parser)
    options.add_predictor(parser)
    parser.add_argument("--severity", type=int, help="apply ImageNet-C corruptions, from 1 to 5")
    options.add_corruption(parser)
    options.add_launch(parser)


def run(args: Namespace) -> int:
    from probdet.data.io import prediction_format
    from probdet.engine.launch import launch

    if args.out:
        prediction_format(args.out)
        options.protect(args.source, args.out)
    return launch(partial(_predict, args), *options.placement(args), cpu=args.device == "cpu")


def _predict(args: Namespace) -> int:
    from detectron2.utils import comm

    from probdet.data.corruptions import Corruption
    from probdet.data.sources import find_source
    from probdet.inference.streaming import predict_in_memory, predict_to_file

    corrupted = args.severity is not None or args.corruption
    corruption = Corruption(args.severity, args.corruption) if corrupted else None
    source, predictor = find_source(args.source, args.images), options.predictor(args)
    if not args.out:
        found = predict_in_memory(predictor, source, corruption)
        if comm.is_main_process():
            least = 0.5 if args.score_threshold is None else args.score_threshold
            print(_table(found[found.score >= least]))
            print(
                f"Corners +- sigma in pixels; scores from {least:g}. Keep all with --out F.parquet."
            )
        return int(len(found.metadata.images or ()) < len(source))
    if (
        outcome := predict_to_file(predictor, source, args.out, corruption, args.score_threshold)
    ) is None:
        return 0
    skipped = f"; skipped {outcome.skipped} unreadable" if outcome.skipped else ""
    print(
        f"Wrote {outcome.detections} detections on {outcome.images} images to {args.out}{skipped}."
    )
    return int(outcome.skipped > 0)


def _table(found: "Predictions") -> str:
    from probdet.evaluation.tables import table

    names, sigma = found.class_name, found.sigma
    rows = [
        [found.image_id[i], names[i], found.score[i]]
        + [
            f"{x:.1f}" + ("" if sigma is None else f" +- {sigma[i, j]:.1f}")
            for j, x in enumerate(box)
        ]
        for i, box in enumerate(found.mean)
    ]
    header = ["image", "class", "score", "x1", "y1", "x2", "y2"]
    if "accepted" in found.extras:
        header.append("certificate")
        for row, accepted in zip(rows, found.extras["accepted"], strict=True):
            row.append("accepted" if accepted else "review")
    return table(header, rows)
