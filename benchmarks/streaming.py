"""Peak memory of `probdet predict` against the number of images.

python benchmarks/streaming.py MODEL IMAGE
"""

import sys
import tempfile
from pathlib import Path

from timing import run_process


def main(model: str, image: Path) -> None:
    for count in (500, 10_000):
        with tempfile.TemporaryDirectory() as folder:
            for index in range(count):
                Path(folder, f"{index}{image.suffix}").symlink_to(image.resolve())
            out = Path(folder, "found.parquet")
            seconds, memory = run_process(
                sys.executable, "-m", "probdet", "predict", model, folder, "--out", out
            )
            print(f"{count:6} images  {seconds:6.1f} s  {memory:.3f} GB")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
