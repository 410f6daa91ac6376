"""Convert predictions between COCO JSON and Parquet, as the files' extensions say.

example:
  probdet convert results.json results.parquet --gt instances_val2017.json
"""

from argparse import ArgumentParser, Namespace

from probdet import file_kinds
from probdet.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="IN", help=options.PREDICTIONS_HELP)
    parser.add_argument("out", metavar="OUT", help="the .parquet or .json file to write")
    parser.add_argument("--gt", help="annotations that name the classes, if IN does not")


def run(args: Namespace) -> None:
    from probdet.data import convert

    options.check_outputs(args, out=file_kinds.PREDICTIONS)
    print(f"Wrote {len(convert(args.source, args.out, args.gt))} detections to {args.out}.")
