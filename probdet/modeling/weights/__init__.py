"""Checkpoints, and other projects' weights, read without running code."""

from detectron2.utils.file_io import PathManager
from iopath.common.file_io import g_pathmgr

# iopath 0.1.9 prints a telemetry traceback on first use.
PathManager.set_logging(False)
g_pathmgr.set_logging(False)
