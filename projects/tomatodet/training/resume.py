"""Saving and restoring a run's state. `Runner.resume` would unpickle any file, and run its stored config."""

from pathlib import Path
from typing import Any

from mmengine.model import is_model_wrapper
from mmengine.runner import Runner, find_latest_checkpoint

from tomatodet.checkpoint.io import Checkpoint, load_weights, read_checkpoint
from tomatodet.checkpoint.migration import RUN_STATE_KEY, migrate_training_state
from tomatodet.utils.errors import TomatodetError


def get_model(runner: Runner) -> Any:
    """Return the runner's model without its distributed wrapper."""
    return runner.model.module if is_model_wrapper(runner.model) else runner.model


def check_work_dir_is_unused(work_dir: Path) -> None:
    """Refuse a directory in which a new run would overwrite weights or results."""
    if any((work_dir / name).exists() for name in ("best.pth", "last.pth")):
        raise TomatodetError(f"{work_dir} holds another run's weights: set `resume`, or another `work_dir`")
    for name in ("history.csv", "metrics.json", "predictions.jsonl", "report.html"):
        if (work_dir / name).exists():
            raise TomatodetError(f"the run would overwrite {work_dir / name}: choose another `work_dir`")


def read_resumed_checkpoint(work_dir: Path, path: Path | None = None) -> Checkpoint | None:
    """Read the checkpoint from which a run resumes.

    Args:
        work_dir: The run's directory.
        path: The checkpoint. By default the directory's last.pth, or `CheckpointHook`'s latest file.

    Returns:
        None if the run has not completed its first epoch.
    """
    if path is None and (work_dir / "last.pth").exists():
        path = work_dir / "last.pth"
    elif path is None and (work_dir / "last_checkpoint").exists():
        path = Path(find_latest_checkpoint(str(work_dir)))
    elif path is None:
        history_path = work_dir / "history.csv"
        epoch_count = len(history_path.read_bytes().splitlines()) - 1 if history_path.exists() else 0
        if epoch_count > 1 or (work_dir / "metrics.json").exists():
            raise TomatodetError(
                f"{work_dir} has no last.pth: start a new run with its best.pth as `weights`"
            )
        return None
    card, state_dict, state = read_checkpoint(path)
    if not state or "optimizer" not in state:
        raise TomatodetError(f"{path} holds no training state: start a new run with it as `weights`")
    if path.resolve().parent != work_dir.resolve():
        check_work_dir_is_unused(work_dir)
    state = migrate_training_state(state, state_dict)
    run_state = state.setdefault(RUN_STATE_KEY, {})
    if not (work_dir / "best.pth").exists():
        run_state["best"] = None
    return Checkpoint(card, state_dict, state)


def collect_training_state(runner: Runner) -> dict[str, Any]:
    """Return what `Runner.save_checkpoint` would write, without the config, which is slow to format."""
    checkpoint = {
        "meta": {"epoch": runner.epoch, "iter": runner.iter, "seed": runner.seed},
        "state_dict": get_model(runner).state_dict(),
        "optimizer": runner.optim_wrapper.state_dict(),
        "message_hub": {"runtime_info": {**runner.message_hub.runtime_info, "cfg": None}},
    }
    if runner.param_schedulers:
        checkpoint["param_schedulers"] = [scheduler.state_dict() for scheduler in runner.param_schedulers]
    runner.call_hook("before_save_checkpoint", checkpoint=checkpoint)
    return checkpoint


def restore_training_state(runner: Runner, resumed: Checkpoint) -> None:
    """Load the weights, the counters and the optimizer's state. Hyperparameters come from the config."""
    checkpoint = {**(resumed.training or {}), "state_dict": dict(resumed.state_dict)}
    loop, wrapper, meta = runner.train_loop, runner.optim_wrapper, checkpoint["meta"]
    loop._epoch, loop._iter = meta["epoch"], meta.get("iter", meta["epoch"] * len(loop.dataloader))
    load_weights(get_model(runner), resumed.state_dict, "the run to resume")  # refuses another architecture
    runner._resume = True  # `EMAHook` then swaps the trained weights back into `state_dict`
    runner.call_hook("after_load_checkpoint", checkpoint=checkpoint)
    get_model(runner).load_state_dict(checkpoint["state_dict"])
    for key, value in checkpoint.get("message_hub", {}).get("runtime_info", {}).items():
        if key not in runner.message_hub.runtime_info:
            runner.message_hub.update_info(key, value)

    stored_groups = checkpoint["optimizer"]["param_groups"]
    group_sizes = [
        [len(g["params"]) for g in groups] for groups in (stored_groups, wrapper.optimizer.param_groups)
    ]
    if group_sizes[0] != group_sizes[1]:
        raise TomatodetError("the run to resume has other parameter groups: restore its optim_wrapper")
    _replay_schedulers(runner, checkpoint[RUN_STATE_KEY].get("history", ()))
    groups = []
    for group, stored_group in zip(wrapper.optimizer.param_groups, stored_groups, strict=True):
        if not runner.param_schedulers and stored_group.get("initial_lr"):  # a hook schedules `lr`
            group.update(
                initial_lr=group["lr"], lr=group["lr"] / stored_group["initial_lr"] * stored_group["lr"]
            )
        groups.append({**group, "params": stored_group["params"]})
    settings = {"param_groups": groups, "base_param_settings": wrapper.base_param_settings}
    wrapper.load_state_dict({**checkpoint["optimizer"], **settings})
    wrapper.initialize_count_status(runner.model, loop.iter, loop.max_iters)


def _replay_schedulers(runner: Runner, history: list[dict[str, float]]) -> None:
    """Step the schedulers as the run did. Their stored state would override a new `lr` or run length."""
    schedulers = runner.param_schedulers or ()
    rows = {row["epoch"]: row for row in history}
    runner.optim_wrapper._global_step = 0  # silences the warning about a step before the optimizer's
    for iteration in range(1, runner.iter + 1):
        epoch, remainder = divmod(iteration, len(runner.train_dataloader))
        for scheduler in schedulers:
            if not scheduler.by_epoch:
                scheduler.step()
        for scheduler in schedulers if not remainder and epoch <= runner.epoch else ():
            if scheduler.by_epoch:
                scheduler.step()
            if getattr(scheduler, "monitor", None) in rows.get(epoch, ()):  # `ReduceOnPlateauLR`
                scheduler.step(rows[epoch])
