"""Finding and reading config files."""

from pathlib import Path

from mmengine import Config

from tomatodet.stack.configs import config_dir
from tomatodet.utils.errors import TomatodetError

MODEL_NAMES = ("afbf-yolo", "afbf-yolo-edge", "sn-yolo", "sn-yolo-edge", "yolo11n", "yolov8n-obb")


def find_config(model: str | Path) -> Path:
    """Return a model name's recommended config, or a file: the given path, else a packaged config."""
    path = Path(f"{model}_n_recommended_tomato.py" if str(model) in MODEL_NAMES else model)
    if str(model) not in MODEL_NAMES and path.is_file() and path.suffix == ".py":
        return path
    for packaged_path in config_dir().glob("*/*.py"):
        if packaged_path.parts[-len(path.parts) :] == path.parts:
            return packaged_path
    raise TomatodetError(f"{model} is neither a config file nor one of {', '.join(MODEL_NAMES)}")


def get_run_name(model: str | Path) -> str:
    """Return the name of a run of `model`, a model name or a config file."""
    return str(model) if str(model) in MODEL_NAMES else Path(model).stem


def read_config(model: str | Path) -> Config:
    """Read the config of `model`, a model name or a file. A config is Python code, and is executed."""
    path = find_config(model)
    try:
        cfg = Config.fromfile(path)
    except Exception as error:
        raise TomatodetError(f"cannot read the config {path}: {error!r}") from error
    if "model" not in cfg:
        raise TomatodetError(f"the config {path} has no `model`")
    return cfg
