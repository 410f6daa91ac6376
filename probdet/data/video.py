"""The frames of video files, which PyAV decodes one at a time.

Frames are numbered from 0 in the order that they are shown. Frame 12 of clip.mp4 has the id and the
file name "clip.mp4/000012".
"""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from fractions import Fraction
from itertools import groupby
from pathlib import Path
from typing import Any, Self

import numpy as np

from probdet.data.io import existing_path
from probdet.data.sources import ImageSource
from probdet.errors import InputError
from probdet.files import PathLike
from probdet.progress import progress
from probdet.structures import Images

SUFFIXES = (
    *(".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi", ".wmv", ".flv", ".ogv"),
    *(".mpg", ".mpeg", ".ts", ".mts", ".m2ts", ".h264", ".h265", ".hevc", ".mjpeg", ".y4m"),
)
# FFmpeg's names. Playlists are not among them, since they make it open other files and addresses.
_CONTAINERS = "mov,matroska,avi,asf,flv,ogg,mpeg,mpegvideo,mpegts,h264,hevc,mjpeg,yuv4mpegpipe"
_USUAL_RATE = Fraction(25)  # frames a second, for a stream that does not say


def is_video(path: PathLike) -> bool:
    """Return whether `path` is named as a video file."""
    return Path(path).suffix.lower() in SUFFIXES and not Path(path).is_dir()


def split_frame_name(name: str) -> tuple[str, int] | None:
    """Return the video and the frame number that an image's name stands for, if it is a frame."""
    video, _, number = name.rpartition("/")
    is_frame = number.isdecimal() and Path(video).suffix.lower() in SUFFIXES
    return (video, int(number)) if is_frame else None


@dataclass(frozen=True, eq=False)
class VideoSource(ImageSource):
    """Frames of the videos in `folder`. Those of one video come together, in rising order."""

    def __getitem__(self, rows: slice | np.ndarray) -> "VideoSource":
        return VideoSource(self.images[rows], self.folder)

    @classmethod
    def find(cls, given: Sequence[PathLike]) -> Self:
        """List every frame of some video files.

        This decodes them once, since the frame count in a file's header is often absent or wrong.

        Returns:
            The frames. A video is named by its path from the folder that holds all of them.
        """
        if others := [path for path in given if not is_video(path)]:
            raise InputError(
                f"{others[0]} is not a video. Give videos and images in separate runs."
            )
        paths = [Path(os.path.abspath(existing_path(path))) for path in given]  # noqa: PTH100
        folder = Path(os.path.commonpath([path.parent for path in paths]))
        names = [
            f"{path.relative_to(folder).as_posix()}/{number:06}"
            for path in dict.fromkeys(paths)
            for number in range(_frame_count(path))
        ]
        return cls(Images.of(names, names), folder)

    def frames(self) -> list[tuple[str, int]]:
        """Return each row's video, relative to `folder`, and its frame number."""
        parts = (name.rpartition("/") for name in self.images.file_name)
        return [(video, int(number)) for video, _, number in parts]

    def decode(self) -> Iterator[np.ndarray | InputError]:
        """Yield each row's upright (H, W, 3) uint8 RGB pixels, or why they cannot be read."""
        for video, rows in groupby(self.frames(), key=lambda frame: frame[0]):
            path = self.folder / video
            decoded = enumerate(_decode(path))
            for _, wanted in rows:
                try:
                    yield _pixels(next(frame for number, frame in decoded if number == wanted))
                except InputError as error:
                    yield InputError(f"From frame {wanted} on, {error}")
                except StopIteration:
                    yield InputError(f"{path} has no frame {wanted}.")


def frame_rate(path: Path) -> Fraction:
    """Return a video's mean number of frames a second."""
    with _video_stream(path) as stream:
        rate = stream.average_rate or stream.guessed_rate or _USUAL_RATE
    return Fraction(rate.numerator, rate.denominator)


def _frame_count(path: Path) -> int:
    """Count the frames. Where a video breaks off, one unreadable frame stands for the rest."""
    count = 0
    try:
        for _ in progress(_decode(path), f"Reading {path.name}", unit="frame"):
            count += 1
    except InputError:
        if not count:
            raise
        return count + 1
    if not count:
        raise InputError(f"{path} holds no frames.")
    return count


@contextmanager
def _video_stream(path: Path) -> Iterator[Any]:
    """Open a file's main video stream, and turn FFmpeg's errors in the block into ours."""
    import av

    options = {"format_whitelist": _CONTAINERS, "protocol_whitelist": "file"}
    try:
        with av.open(f"file:{path}", options=options) as container:
            if (stream := container.streams.best("video")) is None:
                raise InputError(f"{path} holds no video stream.")
            yield stream
    except av.FFmpegError as error:
        raise InputError(f"{path} cannot be read as a video ({error.strerror}).") from None


def _decode(path: Path) -> Iterator[Any]:
    with _video_stream(path) as stream:
        yield from stream.container.decode(stream)


def _pixels(frame: Any) -> np.ndarray:
    """Return a frame as players show it: phones store it unturned, with the angle beside it."""
    turned = np.rot90(frame.to_ndarray(format="rgb24"), round(frame.rotation / 90))
    return np.ascontiguousarray(turned)
