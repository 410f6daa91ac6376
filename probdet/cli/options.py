"""Options for the files that commands read and write, spelled alike everywhere."""

import re
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING, Any

from probdet import files

if TYPE_CHECKING:
    from probdet.structures import GroundTruth

GT_HELP = "COCO .json, Open Images box .csv, or a VOC folder or split .txt"
PREDICTIONS_HELP = "Parquet, or a COCO result list"

_INPUT_ARGUMENTS = (
    *("gt", "labels", "class_names", "hierarchy", "in_distribution"),
    *("predictions", "source", "objects", "views", "image"),
    *("model", "ensemble", "calibration", "certificate", "embedding", "file"),
)


def add_images(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--images", metavar="DIR", help="image folder (default: near the annotations)"
    )


def add_score_threshold(parser: ArgumentParser, default: float | str = "the best F1") -> None:
    """`default` is a number, or says in words what the command does without one."""
    value = default if isinstance(default, float) else None
    parser.add_argument(
        "--score-threshold", type=float, default=value, metavar="T", help=f"default: {default}"
    )


def add_seed(parser: ArgumentParser, purpose: str) -> None:
    parser.add_argument("--seed", type=int, default=0, metavar="N", help=purpose)


def add_scored_files(parser: ArgumentParser) -> None:
    parser.add_argument("gt", metavar="GT", help=GT_HELP)
    parser.add_argument("predictions", metavar="PREDICTIONS", help=PREDICTIONS_HELP)
    add_ground_truth(parser)


def add_target_precision(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--target-precision", type=float, default=0.9, metavar="P", help="default: 0.9"
    )


def add_protocol(parser: ArgumentParser) -> None:
    parser.add_argument("--protocol", default="default", help="default, or harakeh2021")


def add_reports(parser: ArgumentParser) -> None:
    parser.add_argument("--json", metavar="F", help="write all figures here")
    parser.add_argument(
        "--html", metavar="F", help="write a report with plots; --images adds crops"
    )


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

    companions = {name: getattr(args, name) for name in ("labels", "class_names", "hierarchy")}
    return read_ground_truth(args.gt, masks, **companions)


def alignment(args: Namespace) -> dict[str, Any]:
    return {
        "images": args.images,
        "class_map": dict(args.class_map),
        "keep_fitted": args.keep_fitted,
    }


def inputs(args: Namespace) -> list[str]:
    """Return every path that a command's arguments name for reading."""
    paths = []
    for name in _INPUT_ARGUMENTS:
        if value := getattr(args, name, None):
            paths += value if isinstance(value, list) else [value]
    return paths


def with_flags(text: str, arguments: Collection[str]) -> str:
    """Rewrite the library's words for the command line: `class_map` becomes --class-map.

    Args:
        arguments: the names of the command's own arguments. Other names stay as they are.
    """

    def flag(match: re.Match[str]) -> str:
        return f"--{match[1].replace('_', '-')}" if match[1] in arguments else match[0]

    return re.sub(r"`(\w+)`", flag, text)


def check_outputs(args: Namespace, **kinds: str) -> None:
    """Refuse outputs that would destroy a file. Each command calls this before it does any work.

    Args:
        kinds: for each output argument, such as `out`, the kind of file that it names.
    """
    outputs = [(getattr(args, name), kind) for name, kind in kinds.items() if getattr(args, name)]
    files.check_outputs(outputs, inputs(args))


def add_actions(
    parser: ArgumentParser, *actions: Callable[[Namespace], Any]
) -> list[ArgumentParser]:
    """A subcommand for each function, named after it. Its help shows the command's examples."""
    group, parsers = parser.add_subparsers(required=True, metavar="ACTION"), []
    lines = (parser.description or "").splitlines()
    for action in actions:
        name = action.__name__.strip("_")
        examples = [line for line in lines if f"{parser.prog} {name} " in line]
        subparser = group.add_parser(
            name,
            help=action.__doc__,
            description="\n".join([action.__doc__ or "", "", "example:", *examples]),
            formatter_class=parser.formatter_class,
        )
        subparser.set_defaults(action=action)
        parsers.append(subparser)
    return parsers
