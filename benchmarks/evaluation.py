"""`probdet evaluate` against tools that compute AP alone, as whole processes; and how it scales.

python benchmarks/evaluation.py [--scaling]
"""

import argparse
import multiprocessing
import sys
import tempfile
from pathlib import Path
from typing import Any

from timing import median_processes

EVALUATE = [sys.executable, "-m", "probdet", "evaluate"]
PEER = """import sys
from {} import COCO, COCOeval
gt = COCO(sys.argv[1])
e = COCOeval(gt, gt.loadRes(sys.argv[2]), "bbox")
e.evaluate(); e.accumulate(); e.summarize()"""

SCALING: dict[str, dict[str, int]] = {
    "5,000 images": {"images": 5000},
    "50,000 images": {"images": 50_000},
    "1,200 classes": {"images": 5000, "classes": 1200},
    "20 objects and 40 detections per image": {"images": 12_500, "objects": 20, "detections": 40},
    "2,000 objects and 4,000 detections per image": {
        "images": 125,
        "objects": 2000,
        "detections": 4000,
    },
}


def _write(folder: Path, suffixes: tuple[str, ...], sizes: dict[str, Any]) -> None:
    from workload import make_workload

    from probdet.data import write_predictions
    from probdet.data.formats import coco

    gt, predictions = make_workload(**sizes)
    coco.write(gt, folder / "gt.json")
    for suffix in suffixes:
        write_predictions(predictions, folder / f"found.{suffix}")


def write(folder: Path, suffixes: tuple[str, ...], sizes: dict[str, Any]) -> None:
    """In another process, since a child's peak memory starts from its parent's."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        pool.apply(_write, (folder, suffixes, sizes))


def against_peers(folder: Path, images: int) -> None:
    write(folder, ("json", "parquet"), {"images": images})
    gt, json = folder / "gt.json", folder / "found.json"
    peers = ("ultrafast_pycocotools", "hotcoco")
    jobs = {
        f"{name}, AP from JSON": [sys.executable, "-c", PEER.format(name), gt, json]
        for name in peers
    }
    jobs |= {
        f"probdet from {kind}": [*EVALUATE, gt, json.with_suffix(f".{kind.lower()}")]
        for kind in ("Parquet", "JSON")
    }
    results = median_processes(jobs, repeats=3)
    best = min(seconds for name, (seconds, _) in results.items() if "AP" in name)
    print(f"\n{images} images, {json.stat().st_size / 1e6:.0f} MB of JSON")
    for name, (seconds, memory) in results.items():
        print(f"  {name:38} {seconds:6.2f} s {memory:5.2f} GB  {seconds / best:5.2f} x peer")


def scaling(folder: Path) -> None:
    for name, sizes in SCALING.items():
        write(folder, ("parquet",), sizes)
        files = folder / "gt.json", folder / "found.parquet"
        seconds, memory = median_processes({name: [*EVALUATE, *files]}, repeats=1)[name]
        size = files[1].stat().st_size / 1e9
        print(f"  {name:46} {size:5.2f} GB file {seconds:6.2f} s {memory:5.2f} GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--scaling", action="store_true", help="needs 3 GB of disk and 10 GB of memory"
    )
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if args.scaling:
            scaling(Path(folder))
        for images in () if args.scaling else (100, 5000):
            against_peers(Path(folder), images)


if __name__ == "__main__":
    main()
