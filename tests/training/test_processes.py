import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from tests.training.helpers import read_history_rows, write_tiny_config

from tomatodet.apis.evaluate_config import evaluate_config
from tomatodet.checkpoint.io import read_checkpoint

TOOLS = Path(__file__).parents[2] / "tools"
SPY = """
import torch
from mmengine.hooks import Hook
from mmyolo.registry import HOOKS
from tomatodet.training.hooks import checkpoint

def record_save(path, *rest, save=checkpoint.save_checkpoint):
    (path.parent / f"written-by-{torch.distributed.get_rank()}").touch()
    save(path, *rest)

checkpoint.save_checkpoint = record_save

@HOOKS.register_module()
class Spy(Hook):
    def after_train(self, runner):
        torch.save(list(runner.model.parameters()), f"{runner.work_dir}/rank-{runner.rank}.pt")
"""


def run_script(script, *arguments, directory):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = str(server.getsockname()[1])
    python_path = os.pathsep.join(filter(None, [str(directory), os.environ.get("PYTHONPATH")]))
    env = {**os.environ, "PYTHON": sys.executable, "PORT": port, "PYTHONPATH": python_path}
    env |= {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    process = subprocess.run([TOOLS / script, *map(str, arguments)], env=env, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stderr


@pytest.mark.slow
def test_two_processes_train_resume_and_test_as_one(scenes, tmp_path):
    (tmp_path / "spy.py").write_text(SPY)
    extra = "custom_imports = dict(imports=['afbf_yolo', 'spy'])\ncustom_hooks = [dict(type='Spy')]"
    config, run = write_tiny_config(tmp_path, extra), tmp_path / "run"
    common = [config, 2, "--data", scenes, "--work-dir", run, "--cfg-options"]
    run_script("dist_train.sh", *common, "train_cfg.max_epochs=1", directory=tmp_path)
    stderr = run_script("dist_train.sh", *common, "train_cfg.max_epochs=2", "--resume", directory=tmp_path)

    assert stderr.count("Resuming after epoch 1") == 1
    assert len(read_history_rows(run)) == 2
    assert [path.name for path in run.glob("written-by-*")] == ["written-by-0"]
    torch.testing.assert_close(*(torch.load(run / f"rank-{rank}.pt") for rank in (0, 1)), rtol=0, atol=0)

    run_script(
        "dist_test.sh",
        config,
        run / "best.pth",
        2,
        "--data",
        scenes,
        "--work-dir",
        tmp_path / "two",
        directory=tmp_path,
    )
    plain_config = write_tiny_config(tmp_path / "plain")
    one = evaluate_config(plain_config, run / "best.pth", scenes, work_dir=tmp_path / "one")
    two = json.loads((tmp_path / "two/metrics.json").read_text())
    assert two["photos"] == 3 and two["per_class"] == one["per_class"]

    def read_scores(name):
        lines = map(json.loads, (tmp_path / name / "predictions.jsonl").read_text().splitlines())
        return {line["image"]: [detection["score"] for detection in line["detections"]] for line in lines}

    torch.testing.assert_close(read_scores("two"), read_scores("one"), atol=2e-4, rtol=0)


@pytest.mark.slow
def test_sigterm_ends_a_run_as_ctrl_c_does(discs, tmp_path):
    config, work_dir = write_tiny_config(tmp_path), tmp_path / "run"
    command = [sys.executable, "-m", "tomatodet", "train", config, "--data", discs, "--work-dir", work_dir]
    with subprocess.Popen([*command, "--epochs", "999"], stderr=subprocess.PIPE, text=True) as process:
        assert any(line.startswith("Epoch 1/") for line in process.stderr)
        process.terminate()
        remaining_output = process.stderr.read()
    assert process.returncode == 143 and "--resume continues" in remaining_output
    assert "Traceback" not in remaining_output and not any(work_dir.glob(".*"))
    assert read_checkpoint(work_dir / "last.pth").training["meta"]["epoch"] >= 1
