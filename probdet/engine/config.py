"""Loading a training config from YAML, without running code."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml
from detectron2.config import CfgNode, get_cfg

from probdet.errors import InputError
from probdet.files import PathLike
from probdet.modeling.config import DATASET_KEYS, add_probdet_config, as_tuple, override

_PACKAGE = Path(__file__).parents[1]
CONFIGS = next(f for f in (_PACKAGE / "configs", _PACKAGE.parent / "configs") if f.is_dir())


def load_config(name: PathLike, options: Sequence[Any] = ()) -> CfgNode:
    """Read a config, and apply overrides to it.

    Args:
        name: a YAML file, or a packaged config such as "demo/retinanet".
        options: KEY VALUE pairs, one after another.

    Returns:
        Detectron2's config with probdet's keys.

    Example:
        >>> load_config("demo/retinanet", ["PROBDET.LOSS", "nll"]).PROBDET.LOSS
        'nll'
    """
    path, cfg = _find(name), get_cfg()
    add_probdet_config(cfg)
    try:
        loaded = CfgNode(CfgNode.load_yaml_with_base(str(path), allow_unsafe=False))
        for key in DATASET_KEYS:
            section, field = key.split(".")
            if field in loaded.get(section, {}):
                loaded[section][field] = as_tuple(loaded[section][field])
        cfg.merge_from_other_cfg(loaded)
    except yaml.constructor.ConstructorError as error:
        raise InputError(
            f"{path} or its base would run code, which is refused. Write the value out as plain "
            f"YAML instead.\n{error.problem_mark}"
        ) from None
    except (yaml.YAMLError, AssertionError, KeyError, ValueError, TypeError, RecursionError) as e:
        raise InputError(f"{path} is not a valid config: {e}") from None
    return override(cfg, options)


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
