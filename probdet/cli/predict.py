"""Detect objects, each with a Gaussian box and a class vector.

An interrupted run goes on where it stopped when the same command is given again.

examples:
  probdet predict detr-r50 photo.jpg
  probdet predict output/run test.json --images images/ --out predictions.parquet
"""

from argparse import ArgumentParser, Namespace
from functools import partial
from typing import TYPE_CHECKING

from probdet import file_kinds
from probdet.cli import model_options, options
from probdet.cli.streams import guarded_streams

if TYPE_CHECKING:
    from probdet.structures import Predictions


def add_arguments(parser: ArgumentParser) -> None:
    model_options.add_model(parser)
    parser.add_argument(
        "source", nargs="+", metavar="SOURCE", help="images, a folder or annotations"
    )
    parser.add_argument("--out", metavar="F", help=".parquet or .json (default: print a table)")
    options.add_score_threshold(parser, "keep all with --out, and print those from 0.5")
    options.add_images(parser)
    model_options.add_predictor(parser)
    parser.add_argument("--severity", type=int, help="apply ImageNet-C corruptions, from 1 to 5")
    model_options.add_corruption(parser)
    model_options.add_launch(parser)


def run(args: Namespace) -> int:
    from probdet.data.io import prediction_format

    options.check_outputs(args, out=file_kinds.PREDICTIONS)
    if args.out:
        prediction_format(args.out)

    from probdet.engine.launch import launch

    job = partial(_predict, args)
    return launch(job, model_options.placement(args), cpu=args.device == "cpu")


@guarded_streams()  # with several devices this runs in new processes
def _predict(args: Namespace) -> int:
    from detectron2.utils import comm

    from probdet.data.corruptions import Corruption
    from probdet.data.sources import find_source
    from probdet.inference.resumable import predict_to_file
    from probdet.inference.streaming import predict_in_memory

    corrupted = args.severity is not None or args.corruption
    corruption = Corruption(args.severity, args.corruption) if corrupted else None
    source, predictor = find_source(args.source, args.images), model_options.predictor(args)
    if not args.out:
        found = predict_in_memory(predictor, source, corruption)
        if comm.is_main_process():
            least = 0.5 if args.score_threshold is None else args.score_threshold
            print(_table(found[found.score >= least]))
            print(
                f"Corners +- sigma in pixels; scores from {least:g}. Keep all with --out F.parquet."
            )
        return int(len(found.metadata.images or ()) < len(source))
    outcome = predict_to_file(predictor, source, args.out, corruption, args.score_threshold)
    if outcome is None:
        return 0
    skipped = f"; skipped {outcome.skipped} unreadable" if outcome.skipped else ""
    print(
        f"Wrote {outcome.detections} detections on {outcome.images} images to {args.out}{skipped}."
    )
    return int(outcome.skipped > 0)


def _table(found: "Predictions") -> str:
    from probdet.evaluation.tables import table

    names, sigma, rows = found.class_name, found.sigma, []
    for i, box in enumerate(found.mean):
        spreads = [""] * 4 if sigma is None else [f" +- {value:.1f}" for value in sigma[i]]
        corners = (f"{x:.1f}{spread}" for x, spread in zip(box, spreads, strict=True))
        rows.append([found.image_id[i], names[i], found.score[i], *corners])
    header = ["image", "class", "score", "x1", "y1", "x2", "y2"]
    if "accepted" in found.extras:
        header.append("certificate")
        for row, accepted in zip(rows, found.extras["accepted"], strict=True):
            row.append("accepted" if accepted else "review")
    return table(header, rows)
