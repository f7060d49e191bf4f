"""Testing a checkpoint under a config, on one or several processes: tools/test.py."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from mmdet.evaluation import DumpDetResults
from mmengine import Config
from mmengine.dist import broadcast_object_list, is_main_process

from tomatodet.checkpoint.io import read_checkpoint
from tomatodet.checkpoint.zoo import resolve_checkpoint
from tomatodet.data.image_io import read_image, write_image
from tomatodet.evaluation.result_writers import write_coco_results, write_dota_results
from tomatodet.reports.evaluation_report import REPORT_OUTPUTS, write_report
from tomatodet.stack.config_files import read_config
from tomatodet.structures.model_card import ModelCard
from tomatodet.structures.nms import keep_best_stage
from tomatodet.training.config import (
    EPOCHS,
    apply_overrides,
    enable_tta,
    find_datasets,
    get_config_value,
    replace_recipe,
    validate_config,
)
from tomatodet.training.datasets import reuse_loaded_sources
from tomatodet.training.metric import TomatoMetric
from tomatodet.training.run_setup import prepare_test
from tomatodet.training.runner import add_required_modules, get_metric, init_process_group, open_runner
from tomatodet.training.third_party import adapt_config, is_third_party
from tomatodet.utils.errors import TomatodetError
from tomatodet.utils.logging import logger
from tomatodet.utils.output_directory import open_output_directory
from tomatodet.visualization.drawing import draw_detections

COCO_RESULTS_NAME, DOTA_RESULTS_NAME = "results.bbox.json", "dota"


def evaluate_config(
    config: str | Path,
    weights: str | Path,
    data: str | Path | Sequence[str | Path] | None = None,
    *,
    split: str | None = None,
    work_dir: str | Path | None = None,
    show_dir: str | Path | None = None,
    out: str | Path | None = None,
    tta: bool = False,
    cfg_options: Mapping[str, Any] | None = None,
    launcher: str = "none",
) -> dict[str, Any]:
    """Run the config's `test_dataloader` and `test_evaluator`, and write the report and result files.

    Args:
        config: A model name, or a tomatodet, mmdet, mmyolo or mmrotate config file.
        weights: A zoo name or a checkpoint. It sets the classes, and `imgsz` unless `cfg_options` does.
        data: One or several labelled directories. By default the config's dataset.
        split: `val`, `test`, `train` or `all`. By default the config's, which is `val` in ours.
        work_dir: The output directory. By default a new one in `runs/`.
        show_dir: A directory, within `work_dir`, for the annotated images.
        out: A .pkl file for the predictions, as MMDetection's analysis tools read them.
        tta: Use the config's `tta_model` and `tta_pipeline`.
        cfg_options: Config values by dotted key. A key that nothing reads is refused.
        launcher: mmengine's launcher of a distributed run.

    Returns:
        The content of metrics.json on the first process, and an empty dict on the others.
    """
    if out and (Path(out).suffix not in (".pkl", ".pickle") or Path(out).exists()):
        raise TomatodetError(f"`out` must be a new .pkl file, not {out}")
    if show_dir and (Path(show_dir).is_absolute() or ".." in Path(show_dir).parts):
        show_dir = Path(show_dir).resolve()
        if show_dir.exists() and any(show_dir.iterdir()):
            raise TomatodetError(f"`show_dir` outside `work_dir` must be new or empty, unlike {show_dir}")
    path, cfg = resolve_checkpoint(weights), read_config(config)
    checkpoint = read_checkpoint(path, cfg)
    overrides = dict(cfg_options or {})
    if "load_from" in overrides:
        raise TomatodetError("load_from would have no effect: the checkpoint argument replaces it")
    configured_work_dir = overrides.pop("work_dir", None)
    if not is_third_party(cfg) and find_datasets(cfg):
        overrides.setdefault("imgsz", checkpoint.card.imgsz)
    if data:
        overrides["data_root"] = resolve_data_roots(data)
    cfg.launcher = launcher
    init_process_group(cfg)
    with reuse_loaded_sources(), ExitStack() as stack:
        cfg = build_config(cfg, overrides, training=False)
        if not cfg.get("test_dataloader"):
            raise TomatodetError(f"{cfg.filename} has no test_dataloader")
        datasets = find_datasets(cfg, "test_dataloader")
        if split and not datasets:
            raise TomatodetError("`split` needs `data`: the config's own dataset is chosen by its ann_file")
        for dataset in datasets if split else ():
            dataset.split = split
        if tta:
            enable_tta(cfg)
        setup = prepare_test(cfg, checkpoint)

        directories = [Path()]
        if is_main_process():
            outputs = [*REPORT_OUTPUTS, COCO_RESULTS_NAME, DOTA_RESULTS_NAME]
            outputs += [str(show_dir)] if show_dir and not Path(show_dir).is_absolute() else []
            data_root = datasets[0].get("data_root") if datasets else None
            directories[0] = stack.enter_context(
                open_output_directory(
                    work_dir or configured_work_dir,
                    "test",
                    outputs,
                    inputs=[path],
                    data_root=Path(data_root) if isinstance(data_root, str) else None,
                )
            )
        broadcast_object_list(directories)
        cfg.update(work_dir=str(directories[0]), load_from=str(path), resume=False)
        runner = stack.enter_context(open_runner(cfg, setup, verbose=True))
        if out:
            runner.test_evaluator.metrics.append(DumpDetResults(out_file_path=str(out)))
        all_scores = runner.test()
        if not is_main_process():
            return {}
        metric, source = get_metric(runner.test_loop), getattr(runner.test_dataloader.dataset, "source", None)
        metadata = {"weights": str(path.resolve()), "imgsz": cfg.get("imgsz", setup.card.imgsz), "tta": tta}
        metadata["evaluator"] = {name: value for name, value in all_scores.items() if "/" in name}
        metrics = write_metric_report(directories[0], metric, setup.card, metadata)
        _write_result_files(directories[0], metric, setup.card, source)
        if show_dir:
            _draw_images(directories[0] / show_dir, metric, setup.card.conf, source and source.root)
    logger.info(f"Report: {directories[0] / 'report.html'}")
    return metrics


def resolve_data_roots(data: str | Path | Sequence[str | Path] | None) -> str | list[str] | None:
    """Return the config's `data_root` for one or several directories."""
    roots = [str(Path(root).resolve()) for root in ([data] if isinstance(data, str | Path) else data or ())]
    return roots[0] if len(roots) == 1 else roots or None


def build_config(cfg: Config, overrides: Mapping[str, Any], training: bool) -> Config:
    """Return a config with the user's `overrides`, by dotted key, and the modules that our commands need."""
    overrides = dict(overrides)
    if recipe := overrides.pop("recipe", None):
        cfg = replace_recipe(cfg, recipe)
    if "randomness" not in cfg:
        cfg.randomness = {"seed": 0}
    original_max_epochs = get_config_value(cfg, EPOCHS)
    apply_overrides(cfg, overrides)
    validate_config(cfg)
    data_root = overrides.get("data_root")
    if is_third_party(cfg) or (data_root and not find_datasets(cfg)):
        data_roots = [data_root] if isinstance(data_root, str) else data_root
        adapt_config(cfg, data_roots, original_max_epochs, cfg_options=overrides, training=training)
    add_required_modules(cfg)
    return cfg


def write_metric_report(
    output_directory: Path, metric: TomatoMetric, card: ModelCard, metadata: Mapping[str, Any]
) -> dict[str, Any]:
    """Write the report on what `metric` scored last, and return the content of metrics.json."""
    evaluation_set = metric.evaluation_set
    return write_report(
        output_directory,
        evaluation_set.samples,
        evaluation_set.mapping.data_classes,
        metric.detections,
        title=card.name,
        mapping=evaluation_set.mapping,
        metadata={**evaluation_set.metadata, "model": card.name, "imgsz": card.imgsz, **metadata},
        conf=card.conf,
    )


def _write_result_files(output_directory: Path, metric: TomatoMetric, card: ModelCard, source: Any) -> None:
    arguments = metric.evaluation_set.samples, metric.detections, metric.evaluation_set.mapping
    write_coco_results(output_directory / COCO_RESULTS_NAME, *arguments, source)
    if card.oriented:
        write_dota_results(output_directory / DOTA_RESULTS_NAME, *arguments)


def _draw_images(output_directory: Path, metric: TomatoMetric, conf: float, data_root: Path | None) -> None:
    if data_root and output_directory.resolve().is_relative_to(data_root.resolve()):
        raise TomatodetError(f"`show_dir` is inside {data_root}, which is never written to")
    for sample, detections in zip(metric.evaluation_set.samples, metric.detections, strict=True):
        detections = keep_best_stage(detections)
        image = draw_detections(read_image(sample.path), detections[detections.scores >= conf])
        parent = data_root if data_root and sample.path.is_relative_to(data_root) else sample.path.parent
        write_image(output_directory / sample.path.relative_to(parent), image)
