"""Find which detections to accept so that a precision is guaranteed, with box intervals.

examples:
  probdet certify val.json val.parquet --target-precision 0.85 --out certificate.json
  probdet predict output/run images/ --certificate certificate.json --out new.parquet
"""

from argparse import ArgumentParser, Namespace

from probdet.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    options.add_scored_files(parser)
    parser.add_argument("--out", required=True, metavar="F")
    options.add_target_precision(parser)
    parser.add_argument("--confidence", type=float, default=0.9, help="default: 0.9")
    parser.add_argument(
        "--coverage", type=float, default=0.9, help="of box intervals; default: 0.9"
    )
    parser.add_argument(
        "--max-accepted",
        type=int,
        metavar="K",
        help="per image; certifies ordinary pooled precision",
    )
    parser.add_argument(
        "--sequence-pattern",
        metavar="REGEX",
        help="the part of a file name that is its sequence, such as '^[^/]+'",
    )
    options.add_seed(parser, "of the split; choose it beforehand")


def run(args: Namespace) -> None:
    from probdet.calibration import certify

    options.protect([args.gt, args.predictions], args.out)
    certificate = certify(
        options.ground_truth(args),
        args.predictions,
        args.target_precision,
        args.confidence,
        args.coverage,
        max_accepted=args.max_accepted,
        sequence_pattern=args.sequence_pattern,
        seed=args.seed,
        **options.alignment(args),
    )
    certificate.save(args.out)
    print(certificate)
