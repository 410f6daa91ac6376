"""Open predictions in the FiftyOne App, on this machine only. Stop it with Ctrl-C.

The dataset persists: the same inputs open it again, with any tags that you added.

example:
  probdet inspect predictions.parquet --gt test.json --images images/
"""

import signal
import sys
from argparse import ArgumentParser, Namespace

from probdet.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("predictions", metavar="PREDICTIONS", help=options.PREDICTIONS_HELP)
    parser.add_argument("--gt", help=options.GT_HELP)
    options.add_score_threshold(parser, "the best F1, or 0.5 without --gt")
    parser.add_argument("--name", help="of the dataset (default: from the inputs)")
    parser.add_argument("--port", type=int, help="default: 5151, or a free one")
    parser.add_argument("--no-browser", action="store_true", help="only print the address")
    parser.add_argument("--no-app", action="store_true", help="only make the dataset")
    options.add_ground_truth(parser)


def run(args: Namespace) -> None:
    gt = options.ground_truth(args) if args.gt else None
    predictions = options.corrected_predictions(args, gt)
    for name in {"SIGTERM", "SIGHUP"} & set(dir(signal)):  # so that exit handlers stop the servers
        signal.signal(getattr(signal, name), lambda number, _: sys.exit(128 + number))

    from probdet.visualization.fiftyone import load
    from probdet.visualization.fiftyone.servers import serve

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
