"""The manual's two ways to predict in several processes, each run by torchrun with two."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np

import probdet

MANUAL = Path(__file__).parents[2] / "docs/formats.md"
PERFECT_DETECTOR = """
import probdet

def detect(file_name):
    gt = probdet.read_ground_truth("test.json")
    objects = gt[gt.images.file_name[gt.image] == file_name]
    return objects.box, [0.9] * len(objects), gt.classes.id_column[objects.label]
"""


def torchrun(*words, folder):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    command += ["--master-addr", "127.0.0.1", "--master-port", port, *words]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    subprocess.run(list(map(str, command)), check=True, cwd=folder, env=environment, timeout=300)


def test_each_process_writes_a_part(scenes, write, tmp_path):
    gt = write("test.json", scenes["test"].read_text())
    script = re.search(r"```py\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    torchrun(write("job.py", PERFECT_DETECTOR + script), folder=tmp_path)
    parts = tmp_path / "parts"
    assert sorted(path.name for path in parts.iterdir()) == ["0.parquet", "1.parquet"]
    assert probdet.evaluate(gt, parts).ap["AP"] == 1

    (parts / "1.parquet").unlink()
    assert "The model never saw 10 of the annotated images." in probdet.evaluate(gt, parts).notes


def test_predict_gives_what_one_process_does(trained, scenes, tmp_path, probdet_cli):
    command = "predict", trained("retinanet"), scenes["test"], "--device", "cpu", "--out"
    torchrun("-m", "probdet", *command, "two.parquet", folder=tmp_path)
    probdet_cli(*command, tmp_path / "one.parquet")
    one, two = (probdet.read_predictions(tmp_path / f"{n}.parquet") for n in ("one", "two"))
    assert len(one) and two.image_id.tolist() == one.image_id.tolist()
    np.testing.assert_allclose(two.mean, one.mean, atol=1e-2)
