"""A whole JSON file, checked against a type."""

import json
import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from probdet.errors import InputError

T = TypeVar("T")

TOO_DEEP = "it is nested more deeply than the limit of about 1,000 levels. Remove that field"
TOO_MANY_DIGITS = "a whole number has more than the limit of 4,300 digits. Write it as a string"


def read_json(path: Path, kind: type[T], expected: str) -> T:
    """`expected` says in words what the file should be, for the error message."""
    raw = path.read_bytes()
    try:
        try:
            return msgspec.json.decode(raw, type=kind, strict=False)
        except (msgspec.DecodeError, UnicodeDecodeError):
            # Slower, but it takes NaN and a byte-order mark, and says where a file goes wrong.
            return msgspec.convert(_parse(raw, path), kind, strict=False)
    except RecursionError:
        raise InputError(f"{path}: {TOO_DEEP}.") from None
    except msgspec.ValidationError as error:
        raise InputError(f"{path} is not {expected}: {error}.") from None


def _parse(raw: bytes, path: Path) -> Any:
    try:
        return json.loads(raw)
    except UnicodeDecodeError:
        raise InputError(f"{path} is not Unicode text; save it as UTF-8.") from None
    except json.JSONDecodeError as error:
        rest = error.doc[error.pos :].strip()
        at_end = re.fullmatch(r"[\w.+-]*", rest) or error.msg.startswith("Unterminated")
        cause = "is truncated" if at_end else "is not valid JSON"
        raise InputError(f"{path} {cause} ({error}). Write or copy it again.") from None
    except ValueError:
        raise InputError(f"{path}: {TOO_MANY_DIGITS}.") from None
