"""The modules that both detectors share. Importing this package registers them with mmyolo."""

from contextlib import redirect_stdout
from importlib import import_module

from tomatodet.stack import prepare

prepare()

# mmdet and mmrotate print to stdout that an optional package of their maintainers is missing.
with redirect_stdout(None):
    import_module("mmdet.datasets")
    import_module("mmrotate.datasets")

import_module(f"{__name__}.detector")
