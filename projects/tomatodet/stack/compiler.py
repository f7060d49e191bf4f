"""Compiling mmcv's C++ and CUDA sources. `ops.py` runs this as a script, in an empty directory."""

import subprocess
import sys
import sysconfig
from pathlib import Path

from torch.utils import cpp_extension

_FLAGS = ["-std=c++20", "-O2", "-w"]
# nvcc spends a minute on torch's headers in every translation unit, so mmcv's 59 CUDA files share a few.
# The files listed here define conflicting symbols, and stay out of the common unit.
_CUDA_GROUPS = (
    ("carafe_cuda", "convex_iou", "bias_act_cuda"),
    ("box_iou_quadri_cuda", "filtered_lrelu"),
    ("box_iou_rotated_cuda", "upfirdn2d_kernel", "roiaware_pool3d_cuda"),
    ("nms_quadri_cuda", "correlation_cuda", "roipoint_pool3d_cuda"),
    ("nms_rotated_cuda", "spconv_ops_cuda", "fused_spconv_ops_cuda", "sparse_pool_ops_cuda"),
    ("iou3d_cuda", "sparse_indice", "sparse_maxpool", "sparse_reordering"),
    ("min_area_polygons", "line_nms_cuda", "voxelization_cuda"),
)


def _write_unit(name: str, sources: list[Path], preamble: str = "") -> str:
    """Write a translation unit that includes `sources`, under a unique `name`: mmcv's file names repeat."""
    unit = Path(name).absolute()
    unit.write_text(preamble + "".join(f'#include "{source}"\n' for source in sources), encoding="utf-8")
    return str(unit)


def _precompile_torch_header(flags: list[str]) -> str:
    """Parsing torch's headers is most of each unit's cost, so it is done once."""
    header = _write_unit("torch_types.h", [Path("torch/types.h")])
    includes = [f"-isystem{path}" for path in (*cpp_extension.include_paths(), sysconfig.get_path("include"))]
    compiler = cpp_extension.get_cxx_compiler()
    command = [compiler, "-x", "c++-header", header, "-o", f"{header}.gch", "-fPIC", *flags, *includes]
    subprocess.run(command, check=True)
    return Path(header).name


def _write_cuda_units(directory: Path) -> list[str]:
    sources = {source.stem: source for source in sorted(directory.glob("*.cu"))}
    groups = [[sources.pop(name) for name in group if name in sources] for group in _CUDA_GROUPS]
    groups.insert(0, list(sources.values()))
    units = [_write_unit(f"cuda_{index}.cu", group) for index, group in enumerate(groups)]
    return [*units, *map(str, directory.glob("*.cpp"))]


def compile_ops(csrc: Path, cuda: bool) -> None:
    """Build `_ext.so` in the current directory from mmcv's `ops/csrc`, with CUDA kernels if `cuda`."""
    pytorch = csrc / "pytorch"
    bindings = pytorch / "pybind.cpp"
    units = [_write_unit(f"cpu_{source.name}", [source]) for source in sorted(pytorch.glob("cpu/*.cpp"))]
    units.append(_write_unit("dispatch.cpp", sorted(set(pytorch.glob("*.cpp")) - {bindings})))
    # The bindings are slow to optimize and gain nothing from it.
    units.append(_write_unit("bindings.cpp", [bindings], '#pragma GCC optimize("O0")\n'))
    includes = [csrc / "common"]
    defines = []
    if cuda:
        units += _write_cuda_units(pytorch / "cuda")
        includes += [csrc / "common" / "cuda", pytorch]
        defines = ["-DMMCV_WITH_CUDA"]
    cpp_extension.load(
        "_ext",
        units,
        extra_cflags=[*_FLAGS, *defines, "-include", _precompile_torch_header(_FLAGS)],
        extra_cuda_cflags=["-std=c++20", "-w", *defines],
        extra_include_paths=[str(directory) for directory in includes],
        build_directory=str(Path.cwd()),
        verbose=True,
    )


if __name__ == "__main__":
    compile_ops(Path(sys.argv[1]), cuda=sys.argv[2] == "cuda")
