"""Split Open Images into images with COCO's classes (shifted) and without (out of distribution).

example:
  probdet split validation-annotations-bbox.csv --out splits
"""

from argparse import ArgumentParser, Namespace

from probdet.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("gt", metavar="GT", help="Open Images' box CSV")
    parser.add_argument("--out", required=True, metavar="DIR", help="a new folder")
    options.add_open_images(parser)


def run(args: Namespace) -> None:
    from probdet.data.open_images_splits import write_splits

    for name, split in write_splits(options.ground_truth(args), args.out)["splits"].items():
        print(f"{args.out}/{name}/bbox.csv: {split['images']} images, {split['boxes']} boxes")
