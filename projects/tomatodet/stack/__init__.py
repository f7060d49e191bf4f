"""Making OpenMMLab importable."""

import sys
from functools import cache
from importlib import import_module

import _tomatodet_import_hook
from tomatodet.stack.dependencies import explain_import_errors


@cache
def prepare() -> None:
    """Import mmyolo and provide mmcv's compiled ops. Later calls do nothing.

    An installed tomatodet does the same on demand, through its import hook. This also works where `.pth`
    files are not processed, such as on `PYTHONPATH`, if it is called before mmdet is imported.

    Raises:
        TomatodetError: If a dependency is missing, or the ops cannot be compiled.
    """
    with explain_import_errors():
        from tomatodet.stack.ops import provide_ops
        from tomatodet.stack.patches import PATCHES

        _tomatodet_import_hook.install_finder()
        # mmcv has imported mmengine by now, and without the `.pth` file that import was not patched.
        config_module = sys.modules["mmengine.config.config"]
        if not isinstance(config_module.__loader__, _tomatodet_import_hook.PatchingLoader):
            with PATCHES[config_module.__name__](config_module):
                pass
        provide_ops()
        import_module("mmyolo")
