"""Reading JSON: a whole file against a type, or a long list in batches.

Each parser has its job. msgspec builds only the fields that a type names, which reads COCO's
annotations 4 times as fast as orjson. simdjson hands arrays to NumPy with no Python object for each
number, which reads class vectors 5 times as fast as msgspec. The standard library takes over where
those refuse: it accepts the NaN that Python programs write, and says where a file goes wrong.
"""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import simdjson

from probdet.errors import InputError
from probdet.files import text_encoding
from probdet.progress import progress

T = TypeVar("T")

TOO_DEEP = "it is nested more deeply than the limit of about 1,000 levels. Remove that field"
TOO_MANY_DIGITS = "a whole number has more than the limit of 4,300 digits. Write it as a string"
BLOCK_BYTES = 2 << 20
MAX_RECORD_BYTES = 256 << 20

_SEPARATOR = re.compile(r"\s*,?\s*")
_UNFINISHED = "a record does not end"


def read_json(path: Path, kind: type[T], expected: str) -> T:
    """Read a whole JSON file.

    Args:
        path: the file.
        kind: the type that its contents must have, such as a `msgspec.Struct`.
        expected: what the file should be, in words, for the error message.

    Returns:
        The contents as an instance of `kind`.
    """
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


def read_batches(path: Path) -> Iterator[list[Any]]:
    """Yield a JSON list's items in batches. Each batch is emptied when the next is asked for."""
    parser, count, problem = simdjson.Parser(), 0, ""
    size = path.stat().st_size
    with path.open("rb") as raw, progress(None, "Reading", total=size, unit_scale=True) as bar:
        encoding = text_encoding(path)
        file = raw if encoding == "utf-8" else codecs.EncodedFile(raw, "utf-8", encoding)
        rest = _after_bracket(file.read(64), path)
        while True:
            block = file.read(max(BLOCK_BYTES, min(len(rest), MAX_RECORD_BYTES + 1 - len(rest))))
            bar.update(len(block))
            try:
                items, rest = _parse_quickly(parser, rest, block)
            except (ValueError, RuntimeError):
                items, rest, problem = _parse_singly(rest + block)
            count += len(items)
            if problem in (TOO_DEEP, TOO_MANY_DIGITS):
                raise InputError(f"{path}, record {count}: {problem}.")
            stuck = not items
            if items:
                yield items
                items.clear()  # the parser can be used again only once its objects are gone
            if stuck and (not block or len(rest) > MAX_RECORD_BYTES):
                break
    if rest.strip().removeprefix(b",").lstrip() != b"]":
        if len(rest) > MAX_RECORD_BYTES and problem == _UNFINISHED:
            raise InputError(
                f"{path}, record {count}: it is larger than the limit of {MAX_RECORD_BYTES >> 20} "
                "MB for one JSON record. Remove its long fields, or use Parquet."
            )
        cut_off = not block and not re.search(rb"\}\s*\]\s*\Z", rest[-4096:])
        cause = "the file is truncated" if cut_off else f"invalid JSON ({problem})"
        raise InputError(f"{path}, record {count}: {cause}. Write or copy it again.")


def _after_bracket(start: bytes, path: Path) -> bytes:
    start = start.lstrip()
    if start.startswith(b"["):
        return start[1:]
    if not start:
        raise InputError(f"{path} is empty. A file with no detections holds [].")
    raise InputError(
        f"{path} does not start with [, as a list of detections does. If it is the ground "
        "truth, the files are in the wrong order: the ground truth comes first."
    )


def _parse_quickly(parser: simdjson.Parser, rest: bytes, block: bytes) -> tuple[list[Any], bytes]:
    """Parse up to the last brace, and return the rest too. It raises unless that ends an item."""
    end = block.rindex(b"}") + 1
    text = b"".join([b"[", rest.lstrip().removeprefix(b","), memoryview(block)[:end], b"]"])
    items: Any = parser.parse(text)
    return list(items), block[end:]


def _parse_singly(raw: bytes) -> tuple[list[Any], bytes, str]:
    """Return the leading whole items, the rest, and why the rest did not parse. NaN is allowed."""
    if _ends_inside_first_item(raw):
        return [], raw, _UNFINISHED
    text, items, end = raw.decode(errors="surrogateescape"), list[Any](), 0
    decoder = json.JSONDecoder()
    while True:
        try:
            item, end = decoder.raw_decode(text, _SEPARATOR.match(text, end).end())  # type: ignore[union-attr]
        except (ValueError, RecursionError) as error:
            return items, text[end:].encode(errors="surrogateescape"), _problem(error)
        items.append(item)


def _ends_inside_first_item(raw: bytes) -> bool:
    """Scan without building objects, which for a huge record would take many gigabytes."""
    try:
        msgspec.json.decode(raw.lstrip().removeprefix(b","), type=msgspec.Raw)
    except (msgspec.DecodeError, RecursionError) as error:
        return "truncated" in str(error)
    return False


def _problem(error: ValueError | RecursionError) -> str:
    if isinstance(error, RecursionError):
        return TOO_DEEP
    if not isinstance(error, json.JSONDecodeError):
        return TOO_MANY_DIGITS
    # A block can end anywhere, even in the middle of a word such as -Infinity.
    at_end = len(error.doc) - error.pos <= len("-Infinity") and len(error.doc) > MAX_RECORD_BYTES
    return _UNFINISHED if at_end or error.msg.startswith("Unterminated") else error.msg
