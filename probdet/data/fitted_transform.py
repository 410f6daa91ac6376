"""What calibrations, certificates and embeddings share: versioned JSON, tied to one model."""

import hashlib
from typing import Any, Self

import msgspec

from probdet.data.formats.json_file import read_json
from probdet.data.io import existing_path
from probdet.errors import InputError, check_version
from probdet.files import PathLike, write_text
from probdet.structures import Metadata, Predictions


class FittedTransform(msgspec.Struct, frozen=True, kw_only=True, tag_field="format"):
    """Something fitted to one model's predictions, and then applied to others of that model.

    Each kind is a subclass with its own `tag`, and its format version is its default for `version`.
    An earlier format of a kind is a subclass of that kind, with the earlier number as its default.
    """

    version: int = 1
    model: str

    def describe(self, metadata: Metadata) -> Metadata:
        """The metadata of predictions once this is applied. Refuses those of another model."""
        raise NotImplementedError

    def apply(self, predictions: Predictions) -> Predictions:
        raise NotImplementedError

    def check_model(self, metadata: Metadata) -> None:
        if metadata.model != self.model:
            kind = str(self.__struct_config__.tag).removeprefix("probdet ")
            raise InputError(
                f"The {kind} is for {self.model or 'a model with no name'}, "
                f"but the predictions are of {metadata.model or 'a model with no name'}. Use the "
                "same model, settings and calibration, or fit a new one."
            )

    @property
    def digest(self) -> str:
        return hashlib.sha256(msgspec.json.encode(self)).hexdigest()[:8]

    def to_dict(self) -> dict[str, Any]:
        return msgspec.to_builtins(self)

    def save(self, path: PathLike) -> None:
        write_text(path, msgspec.json.format(msgspec.json.encode(self), indent=1).decode() + "\n")

    @classmethod
    def format_version(cls) -> int:
        """Return the version of the format that this class reads and writes."""
        return next(f.default for f in msgspec.structs.fields(cls) if f.name == "version")

    @classmethod
    def from_dict(cls, contents: dict[str, Any], source: str) -> Self:
        """`FittedTransform.from_dict` gives whichever kind the contents are."""
        kinds = {
            k.__struct_config__.tag: k
            for k in (cls.__subclasses__() if cls is FittedTransform else [cls])
        }
        if (kind := kinds.get(str(contents.get("format")))) is None:
            raise InputError(f"{source} is not a {' or '.join(map(str, kinds))}.")
        version = contents.get("version")
        kind = next((old for old in kind.__subclasses__() if old.format_version() == version), kind)
        check_version(version, kind.format_version(), source)
        try:
            return msgspec.convert(contents, kind)
        except msgspec.ValidationError as error:
            raise InputError(f"{source} is damaged ({error}); fit it again.") from None

    @classmethod
    def load(cls, path: PathLike) -> Self:
        contents = read_json(existing_path(path), dict, "a file that probdet fitted")
        return cls.from_dict(contents, str(path))
