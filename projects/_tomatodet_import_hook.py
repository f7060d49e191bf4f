"""The import hook that lets OpenMMLab's own tools start, before a config's `custom_imports` can run.

`tomatodet.pth` installs it at interpreter start, so spawned workers have it too. It is a top-level module
so that a process that never imports OpenMMLab never imports tomatodet either.
"""

import sys
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

OPS_MODULE = "mmcv._ext"
PATCHED_MODULES = ("mmengine.config.config", "mmyolo", "mim.utils.utils")


class PatchingLoader(SourceFileLoader):
    """Executes a module of `PATCHED_MODULES` with its patch from `tomatodet.stack.patches`."""

    def exec_module(self, module: ModuleType) -> None:
        from tomatodet.stack.patches import PATCHES

        with PATCHES[self.name](module):
            super().exec_module(module)


class OpenMMLabFinder:
    """A `sys.meta_path` finder that answers only for `OPS_MODULE` and `PATCHED_MODULES`."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != OPS_MODULE and name not in PATCHED_MODULES:
            return None
        finders = (finder for finder in sys.meta_path if not isinstance(finder, OpenMMLabFinder))
        spec = next(filter(None, (finder.find_spec(name, path) for finder in finders)), None)  # type: ignore[arg-type]
        if name == OPS_MODULE and spec is None:
            from tomatodet.stack.ops import try_provide_ops

            try_provide_ops()
            return PathFinder.find_spec(name, sys.modules["mmcv"].__path__)
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = PatchingLoader(name, spec.loader.path)
        return spec


def install_finder() -> None:
    """Put the finder first in `sys.meta_path`, unless it is there already."""
    if not any(isinstance(finder, OpenMMLabFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, OpenMMLabFinder())
