"""Locating the configs and the other files that a wheel keeps under `tomatodet/.mim`."""

from pathlib import Path


def get_resource_directory() -> Path:
    """Return the parent of `configs`, `tools`, `zoo` and `requirements`: `.mim`, or the checkout's root."""
    package_directory = Path(__file__).resolve().parents[1]
    mim_directory = package_directory / ".mim"
    return mim_directory if mim_directory.is_dir() else package_directory.parents[1]


def config_dir() -> Path:
    """Return the `configs` directory of the wheel or the checkout."""
    return get_resource_directory() / "configs"
