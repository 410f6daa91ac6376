"""Score predictions: AP, proper scores by partition, and calibration.

examples:
  probdet evaluate test.json predictions.parquet --json report.json
  probdet evaluate validation-annotations-bbox.csv predictions.parquet --metrics all
"""

from argparse import ArgumentParser, Namespace

from probdet.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("gt", metavar="GT", help=options.GT_HELP)
    parser.add_argument("predictions", metavar="PREDICTIONS", help=options.PREDICTIONS_HELP)
    options.add_score_threshold(parser)
    parser.add_argument("--protocol", default="default", help="default, or harakeh2021")
    parser.add_argument(
        "--metrics",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="also compute pdq, pmb_nll, olrp, laece (with LaACE0 and D-ECE), or all",
    )
    parser.add_argument("--json", metavar="F", help="write the whole report here")
    options.add_ground_truth(parser)


def run(args: Namespace) -> None:
    from probdet.evaluation import evaluate, further

    options.protect([args.gt, args.predictions], args.json)
    metrics = further.chosen([name for word in args.metrics for name in word.split(",")])
    report = evaluate(
        options.ground_truth(args, masks="pdq" in metrics),
        args.predictions,
        score_threshold=args.score_threshold,
        protocol=args.protocol,
        metrics=metrics,
        **options.alignment(args),
    )
    print(report)
    if args.json:
        report.write_json(args.json)
