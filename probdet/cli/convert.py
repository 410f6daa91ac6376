"""Convert predictions between COCO JSON and Parquet, or any ground truth to COCO JSON.

examples:
  probdet convert results.json results.parquet --gt instances_val2017.json
  probdet convert corners.json results.json --box-format xyxy
  probdet convert VOC2007/ImageSets/Main/test.txt test.json
"""

from argparse import ArgumentParser, Namespace

from probdet.cli import options


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("source", metavar="IN", help="detections or ground truth, in any format")
    parser.add_argument("out", metavar="OUT", help="the .parquet or .json file to write")
    parser.add_argument("--gt", help="annotations that name the classes, if IN does not")
    options.add_images(parser)
    options.add_image_size(parser)
    options.add_corrections(parser)
    options.add_ground_truth_reading(parser)


def run(args: Namespace) -> None:
    from probdet.data import convert
    from probdet.data.io import holds_ground_truth
    from probdet.structures import GroundTruth

    source, gt = args.source, options.ground_truth(args) if args.gt else None
    if gt is None and (args.imports or args.scored_gt or holds_ground_truth(source)):
        source = options.ground_truth(args, masks=True, path=source)
    corrections = options.corrections(args)
    written = convert(source, args.out, gt, args.images, image_size=args.image_size, **corrections)
    if not isinstance(written, GroundTruth):
        print(f"Wrote {len(written)} detections to {args.out}.")
        return
    print(f"Wrote {len(written)} objects on {len(written.images)} images to {args.out}.")
    for note in written.notes:
        print(note)
