"""The two servers behind FiftyOne: its MongoDB database and its App.

Neither has authentication, so both listen on loopback only. FiftyOne is imported late here, since
it reads its database's address on import.
"""

import atexit
import contextlib
import importlib.util
import json
import logging
import os
import shutil
import socket
import subprocess
import sys
import time
import webbrowser
from pathlib import Path
from typing import TYPE_CHECKING

from probdet.errors import InputError

if TYPE_CHECKING:
    import fiftyone as fo

LOOPBACK = "127.0.0.1"
_USUAL_PORT = 5151
_START_SECONDS = 60


def connect() -> None:
    """Use the user's database, or FiftyOne's own, or else start one until this process ends."""
    if (spec := importlib.util.find_spec("fiftyone")) is None:
        raise ModuleNotFoundError("No module named 'fiftyone'", name="fiftyone")
    config_file = Path(
        os.environ.get("FIFTYONE_CONFIG_PATH", Path.home() / ".fiftyone/config.json")
    )
    config = json.loads(config_file.read_bytes()) if config_file.is_file() else {}

    def setting(name: str) -> str | None:
        return os.environ.get(f"FIFTYONE_{name.upper()}", config.get(name))

    def configure(name: str, value: str | bool) -> None:
        os.environ[f"FIFTYONE_{name.upper()}"] = str(value).lower()  # for the App's process too
        if "fiftyone" in sys.modules:
            setattr(sys.modules["fiftyone"].config, name, value)

    if setting("do_not_track") is None:
        configure("do_not_track", True)
    is_bundled = any(
        any(Path(root).glob("db/bin/mongod*")) for root in spec.submodule_search_locations or ()
    )
    is_set_in_code = "fiftyone" in sys.modules and sys.modules["fiftyone"].config.database_uri
    if not (setting("database_uri") or is_set_in_code or is_bundled):
        folder = Path(setting("database_dir") or Path.home() / ".fiftyone/var/lib/probdet")
        configure("database_uri", f"mongodb://{LOOPBACK}:{_start_database(folder)}")


def _start_database(folder: Path) -> int:
    """Return the port of a database on `folder`: one that another process started, or a new one."""
    port_file, lock = folder / "port", folder / "mongod.lock"  # a clean stop empties the lock
    locked = port_file.is_file() and lock.is_file() and lock.stat().st_size
    if locked and _is_listening(int(port_file.read_text())):
        return int(port_file.read_text())
    # FiftyOne never looks for `mongod` on the PATH itself.
    search = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    if (mongod := shutil.which("mongod", path=search)) is None:
        raise InputError(
            "FiftyOne needs MongoDB. Install it with `conda install -c conda-forge mongodb`, or "
            "set FIFTYONE_DATABASE_URI."
        )
    folder.mkdir(parents=True, exist_ok=True)
    port, log = _free_port(), folder / "mongod.log"
    with log.open("w") as output:
        command = [mongod, "--dbpath", str(folder), "--nounixsocket"]
        command += ["--bind_ip", LOOPBACK, "--port", str(port)]
        # In its own session, so that Ctrl-C reaches us first and FiftyOne can finish writing.
        server = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
    atexit.register(_stop_database, server, os.getpid())
    deadline = time.monotonic() + _START_SECONDS
    while not _is_listening(port):
        if server.poll() is not None or time.monotonic() > deadline:
            raise InputError(f"mongod did not start; see {log}.")
        time.sleep(0.05)
    port_file.write_text(str(port))
    return port


def _stop_database(server: subprocess.Popen, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # not in a forked worker
        server.terminate()
        server.wait()


def serve(dataset: "fo.Dataset", port: int | None = None, browser: bool = True) -> None:
    """Show a dataset in the App until Ctrl-C.

    Args:
        dataset: it opens on its saved overview, if it has one.
        port: by default 5151, or a free one if that is in use.
        browser: whether to open the App in the user's browser.
    """
    import fiftyone as fo

    if port and _is_listening(port):  # FiftyOne would take over whatever App is there
        raise InputError(f"Port {port} is in use; choose another `port`.")
    port = port or (_free_port() if _is_listening(_USUAL_PORT) else _USUAL_PORT)
    overview = "predictions: overview"
    view = dataset.load_saved_view(overview) if dataset.has_saved_view(overview) else dataset.view()
    logging.getLogger("fiftyone").setLevel(logging.ERROR)  # it gives advice on remote sessions
    session = fo.launch_app(dataset, view, address=LOOPBACK, port=port, remote=True)
    try:
        print(f"The App is at http://{LOOPBACK}:{port}. Stop it with Ctrl-C.", flush=True)
        if browser:
            webbrowser.open(f"http://{LOOPBACK}:{port}")
        with contextlib.suppress(KeyboardInterrupt):
            session.wait(-1)
    finally:
        _kill_app(port)
        fo.close_app()


def _kill_app(port: int) -> None:
    """Kill the App, which would wait for ever on an open browser tab. It has no unsaved state."""
    import psutil

    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.cmdline()[1:4] == ["main.py", "--port", str(port)]:
                child.kill()


def _free_port() -> int:
    """Return a loopback port that nothing listens on."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        return probe.getsockname()[1]


def _is_listening(port: int) -> bool:
    """Return whether something listens on this loopback port."""
    with socket.socket() as probe:
        return probe.connect_ex((LOOPBACK, port)) == 0
