"""Open predictions in the FiftyOne App, on this machine only. Stop it with Ctrl-C.

The dataset persists, and your tags follow its images and labels when the inputs change.

example:
  probdet inspect predictions.parquet --gt test.json --images images/
  probdet inspect old.parquet new.parquet --gt test.json
"""

import signal
import sys
from argparse import ArgumentParser, Namespace

from probdet.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "predictions",
        nargs="+",
        metavar="PREDICTIONS",
        help=f"{options.PREDICTIONS_HELP}; one file for each model",
    )
    parser.add_argument("--gt", help=options.GT_HELP)
    parser.add_argument(
        "--score-threshold",
        type=float,
        action="append",
        metavar="T",
        help="the lowest score that the views show; give it once, or once for each model "
        "(default: each model's best F1, or 0.5 without --gt)",
    )
    parser.add_argument("--name", help="of the dataset (default: from the inputs)")
    parser.add_argument("--port", type=int, help="default: 5151, or a free one")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")
    parser.add_argument("--no-app", action="store_true", help="only make the dataset")
    options.add_ground_truth(parser)


def run(args: Namespace) -> int:
    from probdet.data import read_predictions

    gt = options.ground_truth(args) if args.gt else None
    predictions = [read_predictions(path) for path in args.predictions]
    for name in {"SIGTERM", "SIGHUP"} & set(dir(signal)):  # so that exit handlers stop the servers
        signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))

    from probdet.visualization.fiftyone import load
    from probdet.visualization.fiftyone.servers import check_port, serve

    check_port(args.port)
    dataset = load(
        predictions,
        gt,
        name=args.name,
        score_threshold=args.score_threshold,
        **options.alignment(args),
    )
    print(f"Dataset: {dataset.name}", flush=True)
    if not args.no_app:
        serve(dataset, args.port, browser=not args.no_browser)
    return int(dataset.has_field("image_problem"))
