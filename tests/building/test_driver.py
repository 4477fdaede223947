"""How the op library treats the NVIDIA driver, against a stand-in that only tells its version."""

import os
import subprocess

import pytest
from support import compiled

from paddle_moe import BuildError
from paddle_moe.build._stamp import SOURCES
from paddle_moe.build._toolchain import find_cuda

OVERLAP = """
#include "kernels/common/target.h"
extern "C" int overlaps(int code, int toolkit, int driver) {
  return paddle_moe::can_overlap_launches(code, toolkit, driver);
}
"""
OLD_DRIVER = 'extern "C" int cuDriverGetVersion(int* version) { *version = 11040; return 0; }'
PROGRAM = """
#include <cuda.h>
#include <cstdio>
#include "kernels/common/target.cu"
int main() {
  paddle_moe::Gpu gpu;
  int previous;
  std::puts(paddle_moe::enter_gpu(0, &gpu, &previous).error.c_str());
  std::puts(paddle_moe::explain(CUDA_ERROR_INVALID_CONTEXT, "encoding").error.c_str());
}
"""


def test_launches_overlap_only_where_the_code_the_toolkit_and_the_driver_allow(tmp_path):
    overlaps = compiled(OVERLAP, tmp_path).overlaps
    assert overlaps(90, 12030, 12030) and overlaps(120, 13000, 13000)
    assert not overlaps(90, 12060, 12020)
    assert not overlaps(90, 12020, 12060)
    assert not overlaps(80, 13000, 13000)


def test_errors_name_an_old_driver_and_the_drivers_code(tmp_path):
    try:
        nvcc = find_cuda().nvcc.command
    except BuildError as error:
        pytest.skip(str(error))
    compiled(OLD_DRIVER, tmp_path)
    (tmp_path / "shim.so").rename(tmp_path / "libcuda.so.1")
    (tmp_path / "main.cu").write_text(PROGRAM)
    subprocess.run([*nvcc, "-std=c++17", f"-I{SOURCES}", "main.cu"], cwd=tmp_path, check=True)
    variables = {**os.environ, "LD_LIBRARY_PATH": str(tmp_path)}
    output = subprocess.check_output([tmp_path / "a.out"], env=variables, text=True)
    of_runtime, of_driver = output.splitlines()
    assert "the NVIDIA driver supports only CUDA 11.4" in of_runtime
    assert of_driver.startswith("encoding failed with") and of_driver.endswith("(201)")
