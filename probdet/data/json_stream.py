"""A JSON list of objects, read a few megabytes at a time."""

import codecs
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import simdjson

from probdet.errors import InputError
from probdet.files import text_encoding
from probdet.progress import progress

BLOCK_BYTES = 2 << 20
MAX_RECORD_BYTES = 256 << 20

_SEPARATOR = re.compile(r"\s*,?\s*")


def read_batches(path: Path) -> Iterator[list[Any]]:
    """The items in batches. Each batch is emptied when the next is asked for."""
    parser, count, problem = simdjson.Parser(), 0, ""
    size = path.stat().st_size
    with path.open("rb") as raw, progress(None, "Reading", total=size, unit_scale=True) as bar:
        encoding = text_encoding(path)
        file = raw if encoding == "utf-8" else codecs.EncodedFile(raw, "utf-8", encoding)
        rest = _after_bracket(file.read(64), path)
        while True:
            block = file.read(max(BLOCK_BYTES, len(rest)))
            bar.update(len(block))
            try:
                items, rest = _parse_quickly(parser, rest, block)
            except (ValueError, RuntimeError):
                items, rest, problem = _parse_singly(rest + block)
            count += len(items)
            stuck = not items
            if items:
                yield items
                items.clear()  # the parser can be used again only once its objects are gone
            if stuck and (not block or len(rest) > MAX_RECORD_BYTES):
                break
    if rest.strip().removeprefix(b",").lstrip() != b"]":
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
    """All up to the last brace. If that does not end an item, the result is not valid JSON."""
    end = block.rindex(b"}") + 1
    text = b"".join([b"[", rest.lstrip().removeprefix(b","), memoryview(block)[:end], b"]"])
    items: Any = parser.parse(text)
    return list(items), block[end:]


def _parse_singly(raw: bytes) -> tuple[list[Any], bytes, str]:
    """The leading whole items, the rest, and why the rest did not parse. Accepts NaN."""
    text, items, end = raw.decode(errors="surrogateescape"), list[Any](), 0
    decoder = json.JSONDecoder()
    while True:
        try:
            item, end = decoder.raw_decode(text, _SEPARATOR.match(text, end).end())  # type: ignore[union-attr]
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", "nested too deeply or a number too long")
            return items, text[end:].encode(errors="surrogateescape"), problem
        items.append(item)
