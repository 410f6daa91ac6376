"""Reading weight files, local or remote, without running code from them."""

import pickle
import re
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from detectron2.utils.file_io import PathManager
from safetensors import SafetensorError
from safetensors.torch import load_file

from probdet.errors import InputError

_HUB = "hf://"
_HUB_OWNERS = ("timm/", "facebook/")  # these may be named without the prefix

_DAMAGE = (
    pickle.UnpicklingError,
    SafetensorError,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
    LookupError,
)

_reconstruct = np.zeros(0).__reduce__()[0]
_ARRAY_PARTS = {
    ("numpy", "ndarray"): np.ndarray,
    ("numpy", "dtype"): np.dtype,
    ("numpy.core.multiarray", "_reconstruct"): _reconstruct,
    ("numpy.core.multiarray", "scalar"): np.float32(0).__reduce__()[0],
    ("numpy.core.numeric", "_frombuffer"): np.zeros(1).__reduce_ex__(5)[0],
    ("collections", "OrderedDict"): OrderedDict,
    ("_codecs", "encode"): lambda text, _: text.encode("latin1"),
}


class _ArraysOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        key = (module.replace("numpy._core", "numpy.core"), name)
        if key not in _ARRAY_PARTS:
            raise pickle.UnpicklingError(f"Unsupported global: {module}.{name}")
        return _ARRAY_PARTS[key]


def read_weight_file(source: str) -> dict[str, Any]:
    """The contents of a .pth, .pkl or .safetensors file, a URL, or `hf://owner/model`."""
    path = _local_path(source)
    try:
        if path.suffix == ".safetensors":
            contents = load_file(path)
        elif path.suffix == ".pkl":
            with path.open("rb") as file:
                contents = _ArraysOnly(file, encoding="latin1").load()
        else:
            contents = torch.load(path, map_location="cpu", weights_only=True)
    except _DAMAGE as error:
        if found := re.search(r"(?:Unsupported global:|GLOBAL) (?:GLOBAL )?([\w.]+)", str(error)):
            raise InputError(
                f"{source} would run code on loading ({found[1]}), which is refused. If you trust "
                "it, save only its tensors again."
            ) from None
        raise InputError(f"{source} is truncated or not a weight file; copy it again.") from None
    if not isinstance(contents, dict):
        raise InputError(f"{source} holds no named weights.")
    return contents


def _local_path(source: str) -> Path:
    if Path(source).is_file():
        return Path(source)
    if source.startswith((_HUB, *_HUB_OWNERS)):
        return _from_hub(source.removeprefix(_HUB))
    if "://" not in source:
        raise InputError(f"The weights {source} do not exist; check the path.")
    try:
        return Path(PathManager.get_local_path(source))
    except OSError as error:
        raise InputError(
            f"Cannot download {source} ({error}). Give a local copy instead."
        ) from None


def _from_hub(name: str) -> Path:
    """`name` is owner/model, or owner/model@revision."""
    from huggingface_hub import hf_hub_download

    repository, _, revision = name.partition("@")
    try:
        return Path(hf_hub_download(repository, "model.safetensors", revision=revision or None))
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot get {name} from the Hugging Face hub: {error}") from None
