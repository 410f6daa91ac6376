"""The exceptions that stand for something the user can mend, and not for a fault of probdet."""

from collections.abc import Collection, Iterable
from itertools import islice


class InputError(ValueError):
    """Bad input. The message names the file, the record and the mend; commands exit with 2."""


class WriteError(InputError, OSError):
    """An output could not be written, as on a full disk."""


def first_few(values: Iterable[object], count: int = 5) -> str:
    """Return the first values, quoted, for an error message."""
    shown = [repr(value) for value in islice(values, count + 1)]
    return ", ".join(shown[:count]) + (", ..." if len(shown) > count else "")


def check_choice(name: str, value: object, known: Collection[object]) -> None:
    """Raise `InputError` unless `value` is among `known`. `name` says what is chosen."""
    if value not in known:
        raise InputError(
            f"There is no {name} {value!r}; choose from {', '.join(map(repr, known))}."
        )


def check_version(version: object, supported: int, source: str) -> None:
    """Raise `InputError` unless the file `source` has the supported format version."""
    if version != supported:
        raise InputError(
            f"{source} has format version {version!r}, but this probdet reads version {supported}. "
            "Upgrade probdet."
        )
