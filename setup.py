"""Ships the top-level configs/ inside the package. The rest is in pyproject.toml."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["probdet*"]), "probdet.configs"],
    package_dir={"probdet.configs": "configs"},
    package_data={
        "probdet": [
            "models/*.pth",
            "py.typed",
            "calibration/recalibration/prior.json",
            "visualization/*.j2",
        ],
        "probdet.configs": ["*/*.yaml"],
    },
)
