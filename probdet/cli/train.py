"""Train a detector, or fit only its Gaussian head.

examples:
  probdet train --config-file demo/retinanet OUTPUT_DIR output/run
  probdet train --config-file coco/detr_r50_energy PROBDET.FREEZE_DETECTOR True \\
      DATASETS.TRAIN train.json DATASETS.TEST val.json OUTPUT_DIR output/head
  probdet train --import my_datasets.py --config-file detectron2_run/ \\
      PROBDET.FREEZE_DETECTOR True DATASETS.TRAIN my_val OUTPUT_DIR output/head
"""

from argparse import REMAINDER, ArgumentParser, Namespace
from functools import partial
from typing import Any

from probdet.cli import model_options, options, registered
from probdet.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--config-file",
        metavar="F",
        help="a YAML file, a run folder, or the name of a packaged or zoo config",
    )
    parser.add_argument("--resume", action="store_true", help="go on from OUTPUT_DIR's checkpoint")
    parser.add_argument("--eval-only", action="store_true", help="evaluate MODEL.WEIGHTS")
    options.add_annotation_reading(parser)
    registered.add_import(parser)
    model_options.add_launch(parser)
    parser.add_argument("overrides", nargs=REMAINDER, metavar="KEY VALUE", help="config overrides")


def run(args: Namespace) -> int:
    from probdet.engine.config import load_config
    from probdet.engine.launch import launch

    if late := [word for word in args.overrides if word.startswith("--")]:
        raise InputError(
            f"Put {late[0]} before the KEY VALUE pairs, and the config in --config-file."
        )
    if not args.config_file:
        raise InputError("Name a config, such as --config-file demo/retinanet.")
    for name, value in options.annotation_reading(args).items():
        if value:
            args.overrides += [f"DATASETS.{name.upper()}", str(value)]
    cfg = load_config(args.config_file, args.overrides)
    job = partial(_run_in_process, args.imports, cfg, args.resume, args.eval_only, args.config_file)
    return launch(job, model_options.placement(args), cpu=cfg.MODEL.DEVICE == "cpu")


def _run_in_process(imports: list[str], *arguments: Any) -> int:
    """Run the job in one process, which has a dataset catalog of its own to fill first."""
    from probdet.engine import run as engine
    from probdet.engine.registered import import_modules

    import_modules(imports)
    return engine.run(*arguments)
