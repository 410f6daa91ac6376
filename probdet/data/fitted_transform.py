"""What calibrations, certificates and embeddings share: versioned JSON, tied to one model."""

import hashlib
from collections.abc import Iterator
from functools import cached_property
from pkgutil import resolve_name
from typing import Any, Self

import msgspec

from probdet.data.formats.json_file import read_json
from probdet.data.io import existing_path, in_parts
from probdet.errors import InputError, check_version
from probdet.files import PathLike, write_text
from probdet.structures import Metadata, Predictions
from probdet.structures.corrections import require_corrections
from probdet.threads import map_ahead, single_threaded_blas

# The classes are imported only when a file asks for them, since they belong to higher layers.
# What `FittedTransform.load` reads, by a file's `format`:
KINDS = {
    "probdet calibration": "probdet.calibration:Calibration",
    "probdet certificate": "probdet.calibration:Certificate",
    "probdet embedding": "probdet.retrieval.embedding:Embedding",
}
# The subclasses that read a kind's earlier files, by `format` and `version`:
EARLIER_VERSIONS = {
    ("probdet calibration", 1): "probdet.calibration.recalibration.version1:CalibrationVersion1",
    ("probdet certificate", 1): "probdet.calibration.certification:CertificateVersion1",
}


class FittedTransform(msgspec.Struct, frozen=True, kw_only=True, dict=True, tag_field="format"):
    """Something fitted to one model's predictions, and then applied to others of that model.

    Each kind is a subclass with its own `tag`, and its format version is its default for `version`.
    An earlier format is a subclass of its kind, listed in `EARLIER_VERSIONS`.

    Attributes:
        version: the version of the file format.
        model: the name of the model that this was fitted to, as in `Metadata.model`.
        corrections: those that the results needed, such as `box_format`, if any.
    """

    version: int = 1
    model: str
    corrections: dict[str, Any] | msgspec.UnsetType = msgspec.UNSET

    def describe(self, metadata: Metadata) -> Metadata:
        """Return the metadata of predictions once this is applied, or refuse another model's."""
        raise NotImplementedError

    def apply(self, predictions: Predictions) -> Predictions:
        """Return the transformed predictions, which must be of the model that was fitted."""
        raise NotImplementedError

    def apply_in_parts(self, predictions: Predictions) -> Iterator[Predictions]:
        """Yield the rows of `apply` a few whole images at a time, for `write_predictions`.

        Later parts are computed while the earlier ones are written, and none is kept. This suits
        calibrations and certificates, in which no image's result depends on another image.
        """
        try:
            with single_threaded_blas():
                yield from map_ahead(self.apply, in_parts(predictions, whole_images=True))
        except InputError:
            self.apply(predictions)  # refuses too, and counts records from the start of the file
            raise

    def check_model(self, metadata: Metadata) -> None:
        """Raise `InputError` unless `metadata` names the model that this was fitted to."""
        if metadata.model != self.model:
            kind = str(self.__struct_config__.tag).removeprefix("probdet ")
            raise InputError(
                f"The {kind} is for {self.model or 'a model with no name'}, "
                f"but the predictions are of {metadata.model or 'a model with no name'}. Use the "
                "same model, settings and calibration, or fit a new one."
            )
        require_corrections(self.corrections or {}, metadata)

    @cached_property
    def digest(self) -> str:
        """Eight hexadecimal digits that identify the contents."""
        return hashlib.sha256(msgspec.json.encode(self.to_dict())).hexdigest()[:8]

    def to_dict(self) -> dict[str, Any]:
        """Return the contents as plain Python values, which `from_dict` reads."""
        return msgspec.to_builtins(self)

    def save(self, path: PathLike) -> None:
        """Write a JSON file, which `load` reads."""
        write_text(path, msgspec.json.format(msgspec.json.encode(self), indent=1).decode() + "\n")

    @classmethod
    def format_version(cls) -> int:
        """Return the version of the format that this class reads and writes."""
        return next(f.default for f in msgspec.structs.fields(cls) if f.name == "version")

    @classmethod
    def from_dict(cls, contents: dict[str, Any], source: str) -> Self:
        """Rebuild what `to_dict` gave, in any version of its format that is still read.

        Args:
            contents: a file's JSON object. A subclass takes only its own kind, and
                `FittedTransform` takes any of `KINDS`.
            source: the name of the file, for messages.

        Returns:
            An instance of the class that reads this format and version.
        """
        name, version = str(contents.get("format")), contents.get("version")
        accepted = list(KINDS) if cls is FittedTransform else [str(cls.__struct_config__.tag)]
        if name not in accepted:
            raise InputError(f"{source} is not a {' or '.join(accepted)}.")
        if isinstance(version, int | float) and (name, version) in EARLIER_VERSIONS:
            kind = resolve_name(EARLIER_VERSIONS[name, int(version)])
        else:
            kind = resolve_name(KINDS[name]) if cls is FittedTransform else cls
        check_version(version, kind.format_version(), source)
        try:
            return msgspec.convert(contents, kind)
        except msgspec.ValidationError as error:
            raise InputError(f"{source} is damaged ({error}); fit it again.") from None

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Read a file that `save` wrote. `FittedTransform.load` reads any of `KINDS`."""
        contents = read_json(existing_path(path), dict, "a file that probdet fitted")
        return cls.from_dict(contents, str(path))
