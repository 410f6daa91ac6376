"""Predicting on many images: decoding ahead, sharing the work, and going on after a stop."""

import hashlib
import logging
import shutil
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from detectron2.utils import comm

from probdet.data import Images, Predictions, read_predictions, write_predictions
from probdet.data.columns import Id
from probdet.data.corruptions import Corruption
from probdet.data.images import read_image
from probdet.data.io import prediction_format
from probdet.data.sources import Source
from probdet.errors import InputError
from probdet.files import PathLike
from probdet.inference.outputs import gathered
from probdet.inference.predictor import Predictor, Prepared
from probdet.progress import progress

logger = logging.getLogger(__name__)

BLOCK = 16  # images per saved part: the most that an interruption loses
_AHEAD = 4


class Outcome(NamedTuple):
    images: int
    detections: int
    skipped: int


def prepared_images(
    predictor: Predictor, source: Source, corruption: Corruption | None = None
) -> Iterator[Prepared | None]:
    """Each image, decoded while the one before is in the network. None for an unreadable one."""

    def prepare(image_id: Id, name: str, width: int, height: int) -> Prepared | None:
        try:
            pixels = read_image(source.folder / name, (width, height))
            return predictor.prepare(corruption(pixels, image_id) if corruption else pixels)
        except InputError as error:
            logger.warning("Skipped: %s", error)
            return None

    pending: deque[Future[Prepared | None]] = deque()
    rows = zip(*source.images.to_lists().values(), strict=True)
    with ThreadPoolExecutor(1 if corruption else _AHEAD) as pool:  # corruptions seed global state
        for _ in progress(
            range(len(source)), "Predicting", unit="image", disable=comm.get_rank() > 0
        ):
            pending.extend(
                pool.submit(prepare, *row) for row in islice(rows, _AHEAD - len(pending))
            )
            yield pending.popleft().result()


def predict_each(
    predictor: Predictor, source: Source, corruption: Corruption | None = None
) -> Iterator[Predictions | None]:
    names = zip(source.images.id.tolist(), source.images.file_name, strict=True)
    for image, name in zip(prepared_images(predictor, source, corruption), names, strict=True):
        yield None if image is None else predictor.run(image, *name)


def predict_in_memory(
    predictor: Predictor, source: Source, corruption: Corruption | None = None
) -> Predictions:
    """All processes share the images, and each gets the whole result in the source's order."""
    rows = np.array_split(np.arange(len(source)), comm.get_world_size())[comm.get_rank()]
    mine = [
        found for found in predict_each(predictor, source[rows], corruption) if found is not None
    ]
    parts = [part for share in comm.all_gather(mine) for part in share]
    if not parts:
        raise _nothing_read(source)
    return gathered(parts)


def predict_to_file(
    predictor: Predictor,
    source: Source,
    out: PathLike,
    corruption: Corruption | None = None,
    score_threshold: float | None = None,
) -> Outcome | None:
    """Memory stays flat, and running again after a stop reuses the finished blocks.

    Returns None on all processes but the first.
    """
    prediction_format(out)
    folder = Path(f"{out}.partial")
    folder.mkdir(parents=True, exist_ok=True)
    job = repr((predictor.metadata.to_dict(), predictor.precision, corruption, score_threshold))
    blocks = {
        folder / f"{_digest(job, source[start : start + BLOCK])}.parquet": start
        for start in range(0, len(source), BLOCK)
    }
    tried: set[Path] = set()

    def fill(wanted: Iterable[Path]) -> None:
        missing = [path for path in wanted if not path.exists() and path not in tried]
        rows = [np.arange(blocks[path], min(blocks[path] + BLOCK, len(source))) for path in missing]
        results = predict_each(
            predictor, source[np.concatenate([[], *rows]).astype(int)], corruption
        )
        for path, block in zip(missing, rows, strict=True):
            if found := [part for part in islice(results, len(block)) if part is not None]:
                joined = gathered(found)
                write_predictions(joined[joined.score >= (score_threshold or 0)], path)
            tried.add(path)

    if done := sum(path.exists() for path in blocks):
        logger.warning("Going on with an earlier run: %d of %d blocks are done.", done, len(blocks))
    fill(list(blocks)[comm.get_rank() :: comm.get_world_size()])
    comm.synchronize()
    if not comm.is_main_process():
        return None
    fill(blocks)  # those of machines that do not share this disk
    parts = [path for path in blocks if path.exists()]
    outcome = _assemble(parts, source, out, corruption) if parts else None
    shutil.rmtree(folder)
    if outcome is None:
        raise _nothing_read(source)
    return outcome


def _digest(job: str, block: Source) -> str:
    """Changes with the model or any image file, so that no stale block is ever reused."""
    files = [block.folder.absolute() / name for name in block.images.file_name]
    stamps = [(f, f.stat().st_size, f.stat().st_mtime_ns) if f.exists() else f for f in files]
    return hashlib.sha256(repr((job, block.images.to_lists(), stamps)).encode()).hexdigest()[:32]


def _assemble(
    parts: list[Path], source: Source, out: PathLike, corruption: Corruption | None
) -> Outcome:
    seen, count = [], 0
    for part in map(read_predictions, parts):
        seen.append(part.metadata.images)
        count += len(part)
    images = Images.concatenate(seen)  # type: ignore[arg-type]
    applied = part.metadata.applied | ({"corruption": asdict(corruption)} if corruption else {})
    stream = (read_predictions(p).with_metadata(images=images, applied=applied) for p in parts)
    write_predictions(stream, out)
    return Outcome(len(images), count, len(source) - len(images))


def _nothing_read(source: Source) -> InputError:
    return InputError(f"None of the {len(source)} images in {source.folder} could be read.")
