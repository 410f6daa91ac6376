"""The `--import` option, by which a command takes a dataset that is registered with Detectron2."""

from argparse import ArgumentParser
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from probdet.files import PathLike
    from probdet.structures import GroundTruth


def add_import(parser: ArgumentParser) -> None:
    """Add `--import`, whose values arrive as `args.imports`."""
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE_OR_FILE",
        help="run this Python module first, to register datasets with Detectron2; repeatable",
    )


def resolve_dataset(
    name: "PathLike", images: "PathLike | None", imports: Sequence[str]
) -> "tuple[PathLike | GroundTruth, PathLike | None]":
    """Replace the name of a registered dataset by its ground truth and its image folder.

    Args:
        name: an annotation file or a registered name, as given on the command line.
        images: the image folder that the user gave, if any, which stands.
        imports: the values of `--import`. Without any, Detectron2 is not loaded.

    Returns:
        The ground truth and the folder, or else `name` and `images` as they were.
    """
    if not imports:
        return name, images
    from detectron2.data import DatasetCatalog

    from probdet.engine.registered import import_modules, read_registered

    import_modules(imports)
    if str(name) not in DatasetCatalog:
        return name, images
    gt, folder = read_registered(str(name))
    return gt, images or Path(folder)
