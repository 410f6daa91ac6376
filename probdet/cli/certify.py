"""Find which detections to accept so that a precision is guaranteed, with box intervals.

examples:
  probdet certify val.json val.parquet --out certificate.json
  probdet certify val.json val.parquet --target-precision 0.85 --out certificate.json
  probdet predict output/run images/ --certificate certificate.json --out new.parquet
"""

from argparse import ArgumentParser, Namespace

from probdet import file_kinds
from probdet.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    options.add_scored_files(parser)
    parser.add_argument("--out", required=True, metavar="F")
    parser.add_argument(
        "--target-precision",
        type=float,
        metavar="P",
        help="default: state the precision that the data can guarantee",
    )
    parser.add_argument("--confidence", type=float, default=0.9, help="of each claim; default: 0.9")
    parser.add_argument(
        "--coverage", type=float, default=0.9, help="of box intervals; default: 0.9"
    )
    parser.add_argument(
        "--max-accepted",
        type=int,
        metavar="K",
        help="per image; default: chosen to suit the data",
    )
    parser.add_argument(
        "--sequence-pattern",
        metavar="REGEX",
        help="the part of a file name that is its sequence, such as '^[^/]+'; "
        "default: the annotations' video_id or the like",
    )
    options.add_seed(parser, "of the split; choose it beforehand")


def run(args: Namespace) -> None:
    from probdet.calibration import certify

    options.check_outputs(args, out=file_kinds.CERTIFICATE)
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
