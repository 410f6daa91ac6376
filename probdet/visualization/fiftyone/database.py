"""A MongoDB for FiftyOne, which never looks for `mongod` on the PATH itself."""

import atexit
import importlib.util
import json
import os
import shutil
import socket
import subprocess
import sys
import time
from pathlib import Path

from probdet.errors import InputError

LOOPBACK = "127.0.0.1"
_START_SECONDS = 60


def connect() -> None:
    """Use the user's database, or FiftyOne's own, or else start one until this process ends."""
    if (spec := importlib.util.find_spec("fiftyone")) is None:
        raise ModuleNotFoundError("No module named 'fiftyone'", name="fiftyone")
    file = Path(os.environ.get("FIFTYONE_CONFIG_PATH", Path.home() / ".fiftyone/config.json"))
    config = json.loads(file.read_bytes()) if file.is_file() else {}

    def setting(name: str) -> str | None:
        return os.environ.get(f"FIFTYONE_{name.upper()}", config.get(name))

    def choose(name: str, value: str | bool) -> None:
        os.environ[f"FIFTYONE_{name.upper()}"] = str(value).lower()  # for the App's process too
        if "fiftyone" in sys.modules:
            setattr(sys.modules["fiftyone"].config, name, value)

    if setting("do_not_track") is None:
        choose("do_not_track", True)
    has_own = any(
        any(Path(root).glob("db/bin/mongod*")) for root in spec.submodule_search_locations or ()
    )
    in_code = "fiftyone" in sys.modules and sys.modules["fiftyone"].config.database_uri
    if not (setting("database_uri") or in_code or has_own):
        folder = Path(setting("database_dir") or Path.home() / ".fiftyone/var/lib/probdet")
        choose("database_uri", f"mongodb://{LOOPBACK}:{_serve(folder)}")


def _serve(folder: Path) -> int:
    """The port of a server on `folder`: one that another process started, or a new one."""
    note, lock = folder / "port", folder / "mongod.lock"  # a clean stop empties the lock
    locked = note.is_file() and lock.is_file() and lock.stat().st_size
    if locked and is_listening(int(note.read_text())):
        return int(note.read_text())
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if (mongod := shutil.which("mongod", path=search)) is None:
        raise InputError(
            "FiftyOne needs MongoDB. Install it with `conda install -c conda-forge mongodb`, or "
            "set FIFTYONE_DATABASE_URI."
        )
    folder.mkdir(parents=True, exist_ok=True)
    port, log = free_port(), folder / "mongod.log"
    with log.open("w") as output:
        command = [mongod, "--dbpath", str(folder), "--nounixsocket"]
        command += ["--bind_ip", LOOPBACK, "--port", str(port)]
        # In its own session, so that Ctrl-C reaches us first and FiftyOne can finish writing.
        server = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
    atexit.register(_stop, server, os.getpid())
    deadline = time.monotonic() + _START_SECONDS
    while not is_listening(port):
        if server.poll() is not None or time.monotonic() > deadline:
            raise InputError(f"mongod did not start; see {log}.")
        time.sleep(0.05)
    note.write_text(str(port))
    return port


def _stop(server: subprocess.Popen, owner: int) -> None:
    if os.getpid() == owner:  # not in a forked worker
        server.terminate()
        server.wait()


def free_port() -> int:
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


def is_listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0
