"""What an exported graph says of itself, in the entries of its ONNX metadata.

Version 1 had no `graph` entry. It took a resized image, and gave raw detections in its pixels.
"""

import json
from collections.abc import Mapping
from typing import NamedTuple, Self

import msgspec
import numpy as np

from probdet.data.fingerprints import Fingerprints
from probdet.errors import InputError, check_version
from probdet.inference.sizes import ResizeRule
from probdet.structures import Metadata

FORMAT_VERSION = 2
GRAPH_PRECISIONS = ("fp32", "int8")
INTERVAL_LEVEL, INTERVAL_OUTPUTS = 0.9, ("low_90", "high_90")

_FINGERPRINT_TYPES = {"digest": "<i8", "thumbnail": "u1", "head_only": "?"}


class GraphDescription(NamedTuple):
    """The contents of a graph's metadata.

    Attributes:
        kind: "detector", or "calibration" for a graph that takes another detector's boxes.
        metadata: that of the graph's outputs, after its calibrations and certificate.
        training_images: by which predictions can say that an image was trained on.
        resize: what a detector's graph does to an image first.
        sixteen_bit_scaling: how a 16-bit image must be brought to 8 bits; see `read_image`.
        precision: that of a detector's convolutions, one of `GRAPH_PRECISIONS`.
    """

    kind: str
    metadata: Metadata
    training_images: Fingerprints | None = None
    resize: ResizeRule | None = None
    sixteen_bit_scaling: str = "stretch"
    precision: str = "fp32"

    def to_entries(self) -> dict[str, str]:
        """Return the metadata's entries, each of which is JSON."""
        header = {"version": FORMAT_VERSION, "kind": self.kind}
        if self.precision != "fp32":
            header["precision"] = self.precision
        entries = {"graph": json.dumps(header), "probdet": json.dumps(self.metadata.to_dict())}
        if self.resize is not None:
            entries["resize"] = json.dumps(
                self.resize._asdict() | {"sixteen_bit_scaling": self.sixteen_bit_scaling}
            )
        if self.training_images:
            columns = {
                name: getattr(self.training_images, name).astype(dtype).tobytes()
                for name, dtype in _FINGERPRINT_TYPES.items()
            }
            entries["training_images"] = msgspec.json.encode(columns).decode()
        return entries

    @classmethod
    def from_entries(cls, entries: Mapping[str, str], source: str) -> Self:
        """Read what `to_entries` gave. `source` names the file in messages."""
        if "probdet" not in entries:
            raise InputError(f"{source} was not written by `probdet export`, so it cannot be run.")
        if "graph" not in entries:
            raise InputError(
                f"{source} was exported by probdet 0.1, and lacks the model's resizing and "
                "calibration. Export the model again."
            )
        try:
            header = json.loads(entries["graph"])
            check_version(header["version"], FORMAT_VERSION, source)
            metadata = Metadata.from_dict(json.loads(entries["probdet"]), source)
            if header["kind"] != "detector":
                return cls(header["kind"], metadata)
            resize = json.loads(entries["resize"])
            scaling = resize.pop("sixteen_bit_scaling")
            training_images = _fingerprints(entries.get("training_images"))
            rule, precision = ResizeRule(**resize), header.get("precision", "fp32")
            return cls("detector", metadata, training_images, rule, scaling, precision)
        except InputError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError, msgspec.DecodeError) as error:
            raise InputError(f"{source} has damaged metadata ({error}); export it again.") from None


def _fingerprints(entry: str | None) -> Fingerprints | None:
    if entry is None:
        return None
    stored = msgspec.json.decode(entry, type=dict[str, bytes])
    digest, thumbnail, head_only = (
        np.frombuffer(stored[name], dtype) for name, dtype in _FINGERPRINT_TYPES.items()
    )
    return Fingerprints(digest, thumbnail.reshape(len(digest), -1), head_only)
