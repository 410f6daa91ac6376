"""Write a model as ONNX, with covariances among its outputs.

example:
  probdet export output/run --out model.onnx
"""

from argparse import ArgumentParser, Namespace

from probdet import file_kinds
from probdet.cli import model_options, options


def add_arguments(parser: ArgumentParser) -> None:
    model_options.add_model(parser)
    parser.add_argument("--out", required=True, metavar="F", help="the .onnx file to write")


def run(args: Namespace) -> None:
    options.check_outputs(args, out=file_kinds.ONNX_MODEL)

    from probdet.inference.export import export
    from probdet.inference.predictor import Predictor

    names = export(Predictor.load(args.model, device="cpu", raw=True), args.out)
    print(f"Wrote {args.out}: image (H, W, 3) uint8 RGB -> {', '.join(names)}, all uncalibrated.")
