"""Generate scenes, train a small detector on them, predict, evaluate and draw.

It downloads nothing, and takes a few minutes on two cores.

example:
  probdet demo --out output/demo
"""

from argparse import ArgumentParser, Namespace


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--out", default="output/demo", metavar="DIR")


def run(args: Namespace) -> None:
    pass
