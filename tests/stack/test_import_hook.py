import subprocess
import sys

import pytest
from mmengine import Config

from tomatodet.stack import prepare
from tomatodet.stack.configs import config_dir

SPAWN_SCRIPT = """
import multiprocessing

def count_kept_boxes():
    import mmyolo, torch
    from mmcv.ops import nms
    return len(nms(torch.tensor([[0.0, 0, 10, 10], [1, 1, 10, 10]]), torch.tensor([0.8, 0.9]), 0.5)[1])

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(count_kept_boxes))
"""


def read_config_text(directory, text):
    prepare()
    (directory / "config.py").write_text(text)
    return Config.fromfile(directory / "config.py")


def test_tomatodet_base_equals_the_file(tmp_path):
    name = "afbf_yolo/afbf-yolo_n_1xb16-200e_coco-format.py"
    cfg = read_config_text(tmp_path, f'_base_ = "tomatodet::{name}"')
    assert cfg.to_dict() == Config.fromfile(config_dir() / name).to_dict()


def test_missing_tomatodet_base_names_the_file(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no_such_config\.py"):
        read_config_text(tmp_path, '_base_ = "tomatodet::afbf_yolo/no_such_config.py"')


def test_package_base_keeps_its_scope_except_in_collate_fn(tmp_path):
    cfg = read_config_text(tmp_path, '_base_ = "mmyolo::yolov6/yolov6_n_syncbn_fast_8xb32-300e_coco.py"')
    assert cfg.train_dataloader.collate_fn == {"type": "yolov5_collate"}
    assert cfg.train_dataloader.dataset["_scope_"] == "mmyolo"


@pytest.mark.slow
def test_spawned_worker_imports_mmyolo_and_the_ops(tmp_path):
    (tmp_path / "spawn.py").write_text(SPAWN_SCRIPT)
    assert subprocess.check_output([sys.executable, tmp_path / "spawn.py"], text=True).split()[-1] == "1"
