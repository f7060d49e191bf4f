"""Test a checkpoint under a config."""

from tomatodet.cli.main import exit_on_error
from tomatodet.cli.tools import FLAGS, create_parser, limit_openmp_spinning, parse_arguments


def main() -> None:
    limit_openmp_spinning()
    parser = create_parser(__doc__)
    parser.add_argument("checkpoint", help="a checkpoint or a zoo name")
    parser.add_argument("--split", help="val, test, train or all; by default the config's")
    parser.add_argument(
        "--show-dir", help="draw the detections into this directory, within the work directory"
    )
    parser.add_argument("--out", help="write the predictions to this .pkl file")
    parser.add_argument("--tta", action="store_true", help="use test-time augmentation")
    parser.add_argument("--benchmark", action="store_true", help="print size and latency instead of scoring")
    args = parse_arguments(parser)

    if args.benchmark:
        from tomatodet.inference.profile import profile

        print(profile(args.checkpoint, args.cfg_options.get("imgsz"), args.config))
        return

    from tomatodet.apis.evaluate_config import evaluate_config
    from tomatodet.reports.evaluation_report import format_metrics

    metrics = evaluate_config(
        args.config,
        args.checkpoint,
        args.data,
        split=args.split,
        work_dir=args.work_dir,
        show_dir=args.show_dir,
        out=args.out,
        tta=args.tta,
        cfg_options=args.cfg_options,
        launcher=args.launcher,
    )
    if metrics:
        print(format_metrics(metrics))


if __name__ == "__main__":
    with exit_on_error(FLAGS):
        main()
