"""Rebuild a zoo model from the publishers' downloads, derived labels included."""

import argparse
from pathlib import Path

from tomatodet.cli.main import exit_on_error


def main() -> None:
    from mmengine import DictAction
    from model_zoo.build import CONFIGS, ZooBuild

    parser = argparse.ArgumentParser(description=f"{__doc__} An interrupted build continues.")
    parser.add_argument("name", choices=CONFIGS)
    for name, description in {
        "laboro": "Laboro Tomato, with polygons",
        "tomatod": "tomatOD",
        "makeml": "Make ML's Tomato Detection",
        "negatives": "images without tomatoes",
    }.items():
        parser.add_argument(f"--{name}", type=Path, required=True, help=description)
    parser.add_argument("--work-dir", type=Path, default=Path("work_dirs/zoo"), help="keeps finished steps")
    parser.add_argument("--zoo", type=Path, default=Path("zoo"), help="the zoo to publish in")
    parser.add_argument("--cfg-options", nargs="+", action=DictAction, default={}, help="key.subkey=value")
    args = parser.parse_args()

    build = ZooBuild(args.laboro, args.tomatod, args.makeml, args.negatives, args.work_dir, args.cfg_options)
    model = build.publish_model(args.name, build.train_model(args.name), args.zoo)
    print(f"Published {args.name}: {model.checkpoint}")


if __name__ == "__main__":
    with exit_on_error():
        main()
