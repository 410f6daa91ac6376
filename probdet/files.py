"""Text files in any Unicode encoding, and output files that appear whole or not at all."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from probdet.errors import InputError

PathLike = str | os.PathLike[str]


@contextmanager
def atomic_path(path: PathLike) -> Iterator[Path]:
    """A temporary path that replaces `path` if the block succeeds."""
    if Path(path).is_char_device() or Path(path).is_fifo():  # such as /dev/stdout
        yield Path(path)
        return
    target = Path(path).resolve()
    if target.is_dir():
        raise InputError(f"{path} is a folder; give a file name.")
    target.parent.mkdir(parents=True, exist_ok=True)
    temporary = target.with_name(f".{os.getpid()}.tmp.{target.name}")
    try:
        yield temporary
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


@contextmanager
def locked(lock_file: Path, output: PathLike) -> Iterator[None]:
    """Keep other processes from writing `output` during the block.

    The operating system releases the lock when a process dies, so a killed run blocks no other.

    Raises:
        InputError: if another process holds `lock_file`.
    """
    from filelock import FileLock, Timeout  # slow to import

    lock_file.parent.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(lock_file).acquire(blocking=False)
    except Timeout:
        raise InputError(
            f"Another process is writing {output}. Wait for it to end, or choose another name."
        ) from None
    with lock:
        yield


def text_encoding(path: Path) -> str:
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))  # reads the byte-order mark of any text


def first_text(path: Path) -> str:
    """The start of a file, by which to tell what it holds."""
    with path.open(encoding=text_encoding(path), errors="replace") as file:
        return file.read(4096).lstrip()


def read_text(path: Path) -> str:
    try:
        return path.read_text(text_encoding(path))
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 (byte {error.start}); save it as UTF-8.") from None


def write_text(path: PathLike, text: str) -> None:
    with atomic_path(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def write_json(path: PathLike, contents: dict[str, Any]) -> None:
    write_text(path, json.dumps(contents, indent=1, allow_nan=False) + "\n")
