"""Loading a config, and overriding its keys, without running code."""

from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode

from probdet.devices import choose_device
from probdet.engine.config import default_config
from probdet.errors import InputError, check_choice, first_few
from probdet.files import PathLike
from probdet.gaussian import LOSSES
from probdet.modeling.caps import CAP_KEYS

_PACKAGE = Path(__file__).parents[1]
CONFIGS = next(f for f in (_PACKAGE / "configs", _PACKAGE.parent / "configs") if f.is_dir())

_CHOICES = {
    "PROBDET.LOSS": (*LOSSES, "none"),
    "PROBDET.COVARIANCE": ("diagonal", "full"),
    "SOLVER.OPTIMIZER": ("SGD", "ADAMW"),
    "SOLVER.CLIP_GRADIENTS.CLIP_TYPE": ("value", "norm", "full_model"),
    "INPUT.FORMAT": ("BGR", "RGB"),
    "INPUT.SIZE_ROUNDING": ("nearest", "down"),
}
_LISTS = [
    f"DATASETS.{role}{part}"
    for role in ("TRAIN", "CALIBRATION", "TEST")
    for part in ("", "_IMAGES")
]


def load_config(name: PathLike, options: Sequence[Any] = ()) -> CfgNode:
    """A YAML file, or a packaged config such as "demo/retinanet", with KEY VALUE overrides."""
    path, cfg = _find(name), default_config()
    try:
        loaded = CfgNode(CfgNode.load_yaml_with_base(str(path), allow_unsafe=False))
        for key in _LISTS:
            section, field = key.split(".")
            if field in loaded.get(section, {}):
                loaded[section][field] = _as_tuple(loaded[section][field])
        cfg.merge_from_other_cfg(loaded)
    except yaml.constructor.ConstructorError as error:
        raise InputError(
            f"{path} or its base would run code, which is refused. Write the value out as plain "
            f"YAML instead.\n{error.problem_mark}"
        ) from None
    except (yaml.YAMLError, AssertionError, KeyError, ValueError, TypeError, RecursionError) as e:
        raise InputError(f"{path} is not a valid config: {e}") from None
    return override(cfg, options)


def override(cfg: CfgNode, options: Sequence[Any]) -> CfgNode:
    """Apply KEY VALUE pairs to `cfg`, and check the result."""
    if len(options) % 2:
        raise InputError(
            f"Config options come in KEY VALUE pairs, but got {first_few(options, 9)}."
        )
    for key, value in zip(options[::2], options[1::2], strict=True):
        try:
            typed = _as_tuple(value) if key in _LISTS else _typed(cfg, key, value)
            cfg.merge_from_list([key, typed])
        except (AssertionError, KeyError, ValueError, TypeError) as error:
            raise InputError(f"Cannot set {key} to {value!r}: {error}") from None
    # A cap that is set by name is meant to hold, even at its default value.
    named_caps = {key for key in options[::2] if key in CAP_KEYS}
    cfg.PROBDET.FIXED_CAPS = tuple(sorted({*cfg.PROBDET.FIXED_CAPS, *named_caps}))
    for key, allowed in _CHOICES.items():
        check_choice(key, value_of(cfg, key), allowed)
    return cfg


def value_of(cfg: CfgNode, key: str) -> Any:
    return reduce(lambda node, part: node[part], key.split("."), cfg)


def _typed(cfg: CfgNode, key: str, value: Any) -> Any:
    """yacs refuses 1 for a float, and 2024 or a Path for a string."""
    try:
        current = value_of(cfg, key)
    except KeyError:
        raise ValueError("there is no such key.") from None
    if isinstance(current, str) and not str(value).startswith(("'", '"')):
        return repr(str(value))
    return float(value) if isinstance(current, float) else value


def _as_tuple(value: Any) -> tuple[str, ...]:
    """One dataset may be given without the tuple around it."""
    if isinstance(value, str) and value.startswith(("(", "[")):
        value = yaml.safe_load(f"[{value.strip()[1:-1]}]")
    return tuple(map(str, value if isinstance(value, tuple | list) else [value] if value else []))


def _find(name: PathLike) -> Path:
    if Path(name).suffix == ".py":
        raise InputError(f"{name} is a Python config, which would run code. Use a YAML config.")
    packaged = CONFIGS / (str(name).removeprefix("configs/").removesuffix(".yaml") + ".yaml")
    for path in (Path(name), packaged):
        if path.is_file():
            return path
    names = (f.relative_to(CONFIGS).with_suffix("").as_posix() for f in CONFIGS.glob("*/*.yaml"))
    usable = sorted(name for name in names if not name.startswith("base/"))
    raise InputError(
        f"There is no config {str(name)!r}. Give a YAML file, or: {', '.join(usable)}."
    )


def restore_config(text: str) -> CfgNode:
    """The config that a checkpoint holds, whichever Detectron2 version wrote it."""
    cfg = default_config()
    cfg.set_new_allowed(True)
    cfg.merge_from_other_cfg(CfgNode(yaml.safe_load(text)))
    cfg.set_new_allowed(False)
    cfg.MODEL.DEVICE = choose_device()
    return cfg
