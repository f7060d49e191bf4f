"""Adds the import hook's `.pth` file to the wheel, and the files that `mim` expects in `tomatodet/.mim`."""

from pathlib import Path
from shutil import copy, copytree, ignore_patterns

from setuptools import setup
from setuptools.command.build_py import build_py

PTH_FILE = "projects/tomatodet.pth"
MIM_DIRECTORIES = ("configs", "requirements", "tools", "zoo")


class BuildWithResources(build_py):
    def run(self) -> None:
        super().run()
        if self.editable_mode:
            # An editable wheel ignores `build_lib`; `install_lib` is its root directory.
            copy(PTH_FILE, self.get_finalized_command("install").install_lib)
            return
        copy(PTH_FILE, self.build_lib)
        mim_directory = Path(self.build_lib, "tomatodet", ".mim")
        for name in MIM_DIRECTORIES:
            copytree(name, mim_directory / name, ignore=ignore_patterns("__pycache__"), dirs_exist_ok=True)
        copy("model-index.yml", mim_directory)


setup(cmdclass={"build_py": BuildWithResources})
