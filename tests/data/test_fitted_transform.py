"""Stored calibrations, certificates and embeddings load by a table, whatever was imported."""

import hashlib
import subprocess
import sys
from pkgutil import resolve_name

import msgspec
import pytest

from probdet.data.fitted_transform import EARLIER_VERSIONS, KINDS, FittedTransform
from probdet.errors import InputError


class Impostor(FittedTransform, frozen=True, kw_only=True, tag="impostor"):
    pass


def test_the_tables_agree_with_the_classes():
    for name, target in KINDS.items():
        assert resolve_name(target).__struct_config__.tag == name
    for (name, version), target in EARLIER_VERSIONS.items():
        assert issubclass(resolve_name(target), resolve_name(KINDS[name]))
        assert resolve_name(target).format_version() == version


def test_a_subclass_is_no_kind_until_it_is_listed():
    contents = Impostor(model="m").to_dict()
    assert Impostor.from_dict(contents, "file") == Impostor(model="m")
    with pytest.raises(InputError, match="is not a probdet calibration or"):
        FittedTransform.from_dict(contents, "file")


def test_a_kind_is_found_without_importing_it_first():
    program = (
        "from probdet.data.fitted_transform import FittedTransform\n"
        "FittedTransform.from_dict({'format': 'probdet embedding', 'version': 99}, 'file')"
    )
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "file has format version 99" in result.stderr


def test_the_digest_is_computed_once_and_follows_the_contents():
    first = Impostor(model="m")
    assert first.digest is first.digest
    stored = b'{"format":"impostor","version":1,"model":"m"}'
    assert first.digest == hashlib.sha256(stored).hexdigest()[:8]
    assert msgspec.json.encode(first) == stored
    assert msgspec.structs.replace(first, model="n").digest != first.digest
