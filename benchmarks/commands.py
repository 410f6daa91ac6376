"""Each command and its Python form, on a small and a large input, with peak memory.

    python benchmarks/commands.py DEMO_FOLDER

DEMO_FOLDER is what `probdet demo` wrote. The Python time leaves out imports and, since it takes
objects, reading and writing files.
"""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from evaluation import write
from timing import run_process

FILES = (
    "gt, found = probdet.read_ground_truth('gt.json'), probdet.read_predictions('found.parquet')"
)
CALIBRATED = FILES + "; calibration = probdet.Calibration.load('c.json')"
# Each command, and the set-up and the statement of its Python form.
ON_FILES = {
    "evaluate gt.json found.parquet": (FILES, "probdet.evaluate(gt, found)"),
    "evaluate gt.json found.parquet --html r.html": (
        FILES + "; from probdet.visualization.html import write_html",
        "write_html(probdet.evaluate(gt, found), 'r.html')",
    ),
    "convert found.parquet out.json": (FILES, "probdet.write_predictions(found, 'out.json')"),
    "calibrate fit gt.json found.parquet --out c.json": (
        FILES,
        "probdet.Calibration.fit(gt, found)",
    ),
    "calibrate apply c.json found.parquet --out q.parquet": (
        CALIBRATED,
        "calibration.apply(found)",
    ),
    "calibrate risk gt.json q.parquet": (
        CALIBRATED + "; q = calibration.apply(found); from probdet.calibration import risk",
        "risk.risk_coverage(gt, q)",
    ),
    "certify gt.json found.parquet --target-precision 0.3 --out k.json": (
        FILES,
        "probdet.certify(gt, found, 0.3)",
    ),
    "compare gt.json found.parquet q.parquet": (
        CALIBRATED,
        "probdet.compare(gt, [found, calibration.apply(found)])",
    ),
}
PREDICTOR = "p = probdet.Predictor.load('model')"
ON_IMAGES = {
    "predict model gt.json --images images --out p.parquet": (
        PREDICTOR + "; names = probdet.read_ground_truth('gt.json').images.file_name",
        "[p(f'images/{name}') for name in names]",
    ),
    "draw p.parquet --images images --out drawn": (
        "from probdet.visualization.drawing import draw_all",
        "draw_all('p.parquet', 'drawn', 'images')",
    ),
    "inspect p.parquet --gt gt.json --images images --no-app": (
        "from probdet.visualization.fiftyone import load",
        "load('p.parquet', 'gt.json', 'images', score_threshold=0.4)",
    ),
}
TIMED = (
    "import time, probdet; {}; start = time.perf_counter(); {}; print(time.perf_counter() - start)"
)


def measure(jobs: dict[str, tuple[str, str]], size: str) -> None:
    for command, python in jobs.items():
        seconds, memory = run_process(sys.executable, "-m", "probdet", *shlex.split(command))
        printed = subprocess.check_output([sys.executable, "-c", TIMED.format(*python)])
        cells = f"{seconds:.2f} s", f"{memory:.2f} GB", f"{float(printed.split()[-1]):.2f} s"
        print(command, size, *cells, sep=" | ", flush=True)


def main(demo: Path) -> None:
    with tempfile.TemporaryDirectory() as name, contextlib.chdir(name):
        folder = Path(name)
        os.environ["FIFTYONE_DATABASE_DIR"] = str(folder / "database")
        for images in (100, 5000):
            write(folder, ("parquet",), {"images": images, "seed": 1})
            measure(ON_FILES, f"{images} images")
        (folder / "model").symlink_to(demo)
        (folder / "images").symlink_to(demo / "scenes_train")
        scenes = json.loads((folder / "images/annotations.json").read_text())
        for images in (10, 1000):
            annotations = [a for a in scenes["annotations"] if a["image_id"] < images]
            part = {"images": scenes["images"][:images], "annotations": annotations}
            (folder / "gt.json").write_text(json.dumps(scenes | part))
            measure(ON_IMAGES, f"{images} scenes")


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
