"""Commands that have several actions, such as `calibrate fit` and `calibrate apply`."""

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import Any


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
