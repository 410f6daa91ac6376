"""Train a detector, or fit only its Gaussian head.

examples:
  probdet train --config-file demo/retinanet OUTPUT_DIR output/run
  probdet train --config-file coco/detr_r50_energy PROBDET.FREEZE_DETECTOR True \\
      DATASETS.TRAIN train.json DATASETS.TEST val.json OUTPUT_DIR output/head
"""

from argparse import REMAINDER, ArgumentParser, Namespace
from functools import partial

from probdet.cli import model_options
from probdet.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--config-file", metavar="F", help="a YAML file, or a packaged config's name"
    )
    parser.add_argument("--resume", action="store_true", help="go on from OUTPUT_DIR's checkpoint")
    parser.add_argument("--eval-only", action="store_true", help="evaluate MODEL.WEIGHTS")
    model_options.add_launch(parser)
    parser.add_argument("overrides", nargs=REMAINDER, metavar="KEY VALUE", help="config overrides")


def run(args: Namespace) -> int:
    from probdet.engine import run as engine
    from probdet.engine.config import load_config
    from probdet.engine.launch import launch

    if late := [word for word in args.overrides if word.startswith("--")]:
        raise InputError(
            f"Put {late[0]} before the KEY VALUE pairs, and the config in --config-file."
        )
    if not args.config_file:
        raise InputError("Name a config, such as --config-file demo/retinanet.")
    cfg = load_config(args.config_file, args.overrides)
    job = partial(engine.run, cfg, args.resume, args.eval_only, args.config_file)
    return launch(job, model_options.placement(args), cpu=cfg.MODEL.DEVICE == "cpu")
