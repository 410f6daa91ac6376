#!/usr/bin/env python
"""Make this conda environment's Python load its own libstdc++ at every start. `make env` runs it.

A process keeps the first libstdc++ that it loads. Wheels from pip, such as onnxruntime and pyarrow,
take the system's, after which conda's PyTorch or NumPy may fail on a missing CXXABI version.
"""

import sys
import sysconfig
from pathlib import Path

LIBRARY = "/lib/libstdc++.so.6"

if __name__ == "__main__" and Path(sys.prefix + LIBRARY).exists():
    Path(sysconfig.get_path("purelib"), "conda-libstdcxx.pth").write_text(
        f"import _ctypes, sys; _ctypes.dlopen(sys.base_prefix + {LIBRARY!r})\n"
    )
