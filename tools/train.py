"""Train a detector from a config."""

from tomatodet.cli.main import exit_on_error
from tomatodet.cli.tools import FLAGS, create_parser, limit_openmp_spinning, parse_arguments
from tomatodet.utils.allocator import retain_freed_memory


def main() -> None:
    limit_openmp_spinning()
    retain_freed_memory()
    parser = create_parser(__doc__)
    parser.add_argument(
        "--resume",
        nargs="?",
        const="auto",
        help="continue the run in --work-dir, or from this checkpoint",
    )
    parser.add_argument("--amp", action="store_true", help="mixed precision, even if the config turns it off")
    parser.add_argument(
        "--auto-scale-lr", action="store_true", help="scale the learning rate by the batch size"
    )
    args = parse_arguments(parser)
    if args.amp:
        args.cfg_options["optim_wrapper.amp"] = True
    if args.auto_scale_lr:
        args.cfg_options["auto_scale_lr.enable"] = True

    from tomatodet.apis.train import train

    train(
        args.config,
        args.data,
        work_dir=args.work_dir,
        resume=args.resume == "auto" or args.resume or False,
        cfg_options=args.cfg_options,
        launcher=args.launcher,
        verbose=True,
    )


if __name__ == "__main__":
    with exit_on_error(FLAGS):
        main()
