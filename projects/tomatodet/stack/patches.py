"""Fixes to OpenMMLab modules, which the import hook applies. Each affects only calls that otherwise fail.

A patch is a context manager around the execution of its module.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from tomatodet.stack.configs import config_dir, get_resource_directory

CONFIG_PREFIX = "tomatodet::"
# The newest mmcv that mmyolo 0.6.0, its last release, accepts.
_MMYOLO_MAX_MMCV_VERSION = "2.0.1"
# The runner passes the other keys of these dataloader entries to the function, without a registry.
_FUNCTION_KEYS = ("collate_fn", "worker_init_fn")


@contextmanager
def bypass_mmcv_version_check(module: Any) -> Iterator[None]:
    """mmyolo asserts mmcv < 2.1 on import, although the mmcv APIs that it uses have not changed since."""
    mmcv: Any = import_module("mmcv")
    import_module("mmdet")  # first, so that its own check sees the actual version
    actual_version, mmcv.__version__ = mmcv.__version__, _MMYOLO_MAX_MMCV_VERSION
    try:
        yield
    finally:
        mmcv.__version__ = actual_version


@contextmanager
def patch_config_inheritance(module: Any) -> Iterator[None]:
    """Resolve `_base_ = "tomatodet::..."`, and keep the `_scope_` of a `package::` base out of `collate_fn`.

    mmengine's `MODULE2PACKAGE` cannot do the first: it would look for `.mim` in the wrong top-level package,
    and would give the base the scope `tomatodet`, which has no registries.
    """
    yield
    get_cfg_path, file2dict = module.Config._get_cfg_path, module.Config._file2dict

    def resolve_base_path(cfg_path: str, filename: str) -> tuple[str, str | None]:
        if cfg_path.startswith(CONFIG_PREFIX):
            return str(config_dir() / cfg_path.removeprefix(CONFIG_PREFIX)), None
        return get_cfg_path(cfg_path, filename)

    def read_config_file(*args: Any, **kwargs: Any) -> tuple[dict, str, dict]:
        variables, text, environment_variables = file2dict(*args, **kwargs)
        for dataloader in (value for value in variables.values() if isinstance(value, dict)):
            for key in _FUNCTION_KEYS:
                if isinstance(dataloader.get(key), dict):
                    dataloader[key].pop("_scope_", None)
        return variables, text, environment_variables

    module.Config._get_cfg_path = staticmethod(resolve_base_path)
    module.Config._file2dict = staticmethod(read_config_file)


@contextmanager
def patch_mim_package_path(module: Any) -> Iterator[None]:
    """mim takes the first path in a wheel's RECORD for its package: wrong for tomatodet and for mmyolo."""
    yield
    get_installed_path = module.get_installed_path

    def get_package_path(package: str) -> str:
        if package == "tomatodet":
            directory = get_resource_directory()
            return str(directory.parent if directory.name == ".mim" else directory)
        if package == "mmyolo" and (spec := find_spec(package)) and spec.origin:
            return str(Path(spec.origin).parent)
        return get_installed_path(package)

    module.get_installed_path = get_package_path


PATCHES = {
    "mmyolo": bypass_mmcv_version_check,
    "mmengine.config.config": patch_config_inheritance,
    "mim.utils.utils": patch_mim_package_path,
}
