"""Choosing the back end that runs a weights file."""

from pathlib import Path

from tomatodet.backends import BACKENDS, Backend, create_runtime_backend, has_cuda
from tomatodet.backends.onnx_model import OnnxModel, is_checkpoint
from tomatodet.checkpoint import zoo
from tomatodet.deploy.onnx_export import NotExportable, load_or_convert_onnx
from tomatodet.stack.dependencies import explain_import_errors
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.logging import logger


@explain_import_errors()
def open_backend(weights: str | Path, name: str | None = None, config: str | Path | None = None) -> Backend:
    """Open a model on a back end.

    Args:
        weights: A zoo name, a checkpoint or an exported file.
        name: One of `BACKENDS`; by default the fastest that can run the model.
        config: The config of a checkpoint that has third-party modules or stores no architecture.
    """
    if name not in (None, *BACKENDS):
        raise TomatodetError(f"`backend` must be one of {', '.join(BACKENDS)}, not {name!r}")
    zoo_model = zoo.find_model(weights)
    if zoo_model is None and not is_checkpoint(Path(weights)):
        if name == "torch":
            raise TomatodetError(f"{weights} is not a checkpoint, so torch cannot run it: change `backend`")
        if config is not None:
            raise TomatodetError(f"`config` applies to checkpoints, and {weights} is not one")
        return create_runtime_backend(OnnxModel.read(Path(weights)), name)
    if name == "torch" or (name is None and has_cuda()):
        return _open_torch_backend(zoo.resolve_checkpoint(weights), config)
    if zoo_model is not None and config is None:
        return create_runtime_backend(OnnxModel.read(zoo_model.runnable), name)
    checkpoint = zoo.resolve_checkpoint(weights)
    try:
        return create_runtime_backend(load_or_convert_onnx(checkpoint, config), name)
    except NotExportable as error:
        if name is not None:
            raise
        logger.info(f"{error}; running it on torch")
        return _open_torch_backend(checkpoint, config)


def _open_torch_backend(checkpoint: Path, config: str | Path | None) -> Backend:
    from tomatodet.backends.torch_backend import create_torch_backend
    from tomatodet.checkpoint.io import load_model

    return create_torch_backend(*load_model(checkpoint, config), device="cuda" if has_cuda() else "cpu")
