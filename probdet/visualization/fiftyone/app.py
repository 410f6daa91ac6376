"""The FiftyOne App, which has no authentication and so listens on loopback only."""

import contextlib
import logging
import webbrowser

import fiftyone as fo
import psutil

from probdet.errors import InputError
from probdet.visualization.fiftyone.database import LOOPBACK, free_port, is_listening

_USUAL_PORT = 5151


def serve(dataset: fo.Dataset, port: int | None = None, browser: bool = True) -> None:
    """Show `dataset` until Ctrl-C."""
    if port and is_listening(port):  # FiftyOne would take over whatever App is there
        raise InputError(f"Port {port} is in use; choose another --port.")
    port = port or (free_port() if is_listening(_USUAL_PORT) else _USUAL_PORT)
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
        _kill_server(port)
        fo.close_app()


def _kill_server(port: int) -> None:
    """Asked politely, it waits for ever on an open browser tab. It holds no unsaved state."""
    for child in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if child.cmdline()[1:4] == ["main.py", "--port", str(port)]:
                child.kill()
