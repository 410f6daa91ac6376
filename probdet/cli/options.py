"""Options that several commands share, so that they are spelled alike everywhere."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from probdet.errors import InputError

if TYPE_CHECKING:
    from probdet.data import GroundTruth
    from probdet.inference.predictor import Predictor

GT_HELP = "COCO .json, Open Images box .csv, or a VOC folder or split .txt"
PREDICTIONS_HELP = "Parquet, or a COCO result list"
MODEL_HELP = "a run folder, a checkpoint, or detr-r50"


def add_images(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--images", metavar="DIR", help="image folder (default: near the annotations)"
    )


def add_score_threshold(parser: ArgumentParser, default: str = "the best F1 per class") -> None:
    parser.add_argument("--score-threshold", type=float, metavar="T", help=f"default: {default}")


def add_scored_files(parser: ArgumentParser) -> None:
    parser.add_argument("gt", metavar="GT", help=GT_HELP)
    parser.add_argument("predictions", metavar="PREDICTIONS", help=PREDICTIONS_HELP)
    add_ground_truth(parser)


def add_target_precision(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--target-precision", type=float, default=0.9, metavar="P", help="default: 0.9"
    )


def add_actions(
    parser: ArgumentParser, *actions: Callable[[Namespace], Any]
) -> list[ArgumentParser]:
    """A subcommand for each function, named after it. Its help shows the command's examples."""
    group, parsers = parser.add_subparsers(required=True, metavar="ACTION"), []
    for action in actions:
        name = action.__name__.strip("_")
        lines = (
            line
            for line in (parser.description or "").splitlines()
            if f"{parser.prog} {name} " in line
        )
        description = "\n".join([action.__doc__ or "", "", "example:", *lines])
        parsers.append(
            group.add_parser(
                name,
                help=action.__doc__,
                description=description,
                formatter_class=parser.formatter_class,
            )
        )
        parsers[-1].set_defaults(action=action)
    return parsers


def add_protocol(parser: ArgumentParser) -> None:
    parser.add_argument("--protocol", default="default", help="default, or harakeh2021")


def add_reports(parser: ArgumentParser) -> None:
    parser.add_argument("--json", metavar="F", help="write all figures here")
    parser.add_argument(
        "--html", metavar="F", help="write a report with plots; --images adds crops"
    )


def add_corruption(parser: ArgumentParser) -> None:
    parser.add_argument("--corruption", metavar="KIND", help="only this kind, not all in rotation")


def add_ground_truth(parser: ArgumentParser) -> None:
    """How to read the ground truth, and how to join predictions to it."""
    add_images(parser)
    parser.add_argument(
        "--class-map",
        action="append",
        default=[],
        type=_renaming,
        metavar="MODEL_NAME=NAME",
        help="the ground truth's name for one of the model's classes; repeatable",
    )
    parser.add_argument(
        "--keep-fitted", action="store_true", help="keep images that the model was fitted on"
    )
    add_open_images(parser)


def add_open_images(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("Open Images files (default: those beside the boxes)")
    group.add_argument("--labels", metavar="CSV", help="verified image-level labels")
    group.add_argument("--class-names", metavar="CSV", help="class descriptions")
    group.add_argument("--hierarchy", metavar="JSON", help="class hierarchy")


def _renaming(text: str) -> tuple[str, str]:
    ours, equals, theirs = text.partition("=")
    if not equals:
        raise ArgumentTypeError("write it as MODEL_NAME=NAME")
    return ours, theirs


def ground_truth(args: Namespace, masks: bool = False) -> "GroundTruth":
    from probdet.data import read_ground_truth

    files = {name: getattr(args, name) for name in ("labels", "class_names", "hierarchy")}
    return read_ground_truth(args.gt, masks, **files)


def alignment(args: Namespace) -> dict[str, Any]:
    return {
        "images": args.images,
        "class_map": dict(args.class_map),
        "keep_fitted": args.keep_fitted,
    }


def add_predictor(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("running the model")
    _add_device(group)
    group.add_argument("--precision", choices=["fp32", "bf16", "fp16"], default="fp32")
    group.add_argument("--merge", default="nms", help="nms (default), bayes_od or bayes_od_ci")
    group.add_argument(
        "--ensemble",
        action="append",
        default=[],
        metavar="MODEL",
        help="another member; repeatable",
    )
    group.add_argument(
        "--dropout-runs", type=int, default=0, metavar="N", help="Monte Carlo dropout; 10 is usual"
    )
    group.add_argument("--calibration", metavar="F", help="apply this after the model's own")
    group.add_argument("--raw", action="store_true", help="leave out the model's own calibration")
    group.add_argument("--certificate", metavar="F", help="mark detections accepted or for review")
    group.add_argument(
        "--set",
        nargs=2,
        action="extend",
        default=[],
        metavar=("KEY", "VALUE"),
        help="override the model's config; repeatable",
    )


def predictor(args: Namespace) -> "Predictor":
    from probdet.inference.predictor import Predictor

    return Predictor.load(
        [args.model, *args.ensemble],
        device=args.device,
        precision=args.precision,
        merge=args.merge,
        dropout_runs=args.dropout_runs,
        options=args.set,
        raw=args.raw,
        calibration=args.calibration,
        certificate=args.certificate,
    )


def add_network(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--network", help="for features: facebook/dinov2-small (default), or timm/resnet18.a1_in1k"
    )
    _add_device(parser)


def _add_device(parser: Any) -> None:
    parser.add_argument("--device", help="cpu or cuda (default: a GPU if there is one)")


def add_launch(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("several devices (torchrun works too)")
    group.add_argument("--num-gpus", type=int, default=1, help="processes on each machine")
    group.add_argument("--num-machines", type=int, default=1)
    group.add_argument("--machine-rank", type=int, default=0)
    group.add_argument("--dist-url", default="auto", help="tcp://HOST:PORT of machine 0")


def placement(args: Namespace) -> tuple[int, int, int, str]:
    return args.num_gpus, args.num_machines, args.machine_rank, args.dist_url


def protect(inputs: list[str | None], *outputs: str | None) -> None:
    """Refuse to write over a file that the command reads."""
    given = {os.path.realpath(path) for path in inputs if path}
    for output in filter(None, outputs):
        if os.path.realpath(output) in given:
            raise InputError(f"{output} is also an input; choose another name for the output.")
