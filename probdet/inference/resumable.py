"""Predicting into a file through saved blocks: memory stays flat, and a stop loses little."""

import hashlib
import logging
import shutil
from collections.abc import Iterable
from dataclasses import asdict
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
from detectron2.utils import comm

from probdet.data import Images, read_predictions, write_predictions
from probdet.data.corruptions import Corruption
from probdet.data.io import prediction_format
from probdet.data.sources import Source
from probdet.files import PathLike
from probdet.inference.outputs import gathered
from probdet.inference.predictor import Predictor
from probdet.inference.streaming import nothing_read, predict_each

logger = logging.getLogger(__name__)

BLOCK = 16  # images per saved part: the most that an interruption loses


class Outcome(NamedTuple):
    images: int
    detections: int
    skipped: int


def predict_to_file(
    predictor: Predictor,
    source: Source,
    out: PathLike,
    corruption: Corruption | None = None,
    score_threshold: float | None = None,
) -> Outcome | None:
    """Reuses an earlier run's finished blocks. Returns None on all processes but the first."""
    prediction_format(out)
    folder = Path(f"{out}.partial")
    folder.mkdir(parents=True, exist_ok=True)
    job = repr((predictor.metadata.to_dict(), predictor.precision, corruption, score_threshold))
    runs = np.split(np.arange(len(source)), range(BLOCK, len(source), BLOCK))
    blocks = {folder / f"{_digest(job, source[rows])}.parquet": rows for rows in runs}
    tried: set[Path] = set()

    def fill(wanted: Iterable[Path]) -> None:
        missing = [path for path in wanted if not path.exists() and path not in tried]
        rows = np.fromiter(chain.from_iterable(blocks[path] for path in missing), int)
        results = predict_each(predictor, source[rows], corruption)
        for path in missing:
            if found := [part for part in islice(results, len(blocks[path])) if part is not None]:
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
        raise nothing_read(source)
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
