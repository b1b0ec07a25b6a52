"""The real nvcc build, which needs no card."""

import ctypes.util
import re
import runpy
import sysconfig

import pybind11
import pytest

from tests.backends.cuda_kernel import host

BUILD = runpy.run_path(str(host.SOURCES / "build.py"))


@pytest.mark.skipif(BUILD["find_nvcc"]() is None, reason="needs nvcc")
def test_it_compiles_for_sm_80_and_sm_90_without_spills(tmp_path):
    target = tmp_path / f"_cuda_kernels{sysconfig.get_config_var('EXT_SUFFIX')}"
    report = BUILD["build"](BUILD["find_nvcc"](), target, [pybind11.get_include()])
    assert sorted(re.findall(r"entry function '\w+' for '(\w+)'", report)) == ["sm_80"] * 9 + ["sm_90"] * 9
    assert report.count(" 0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads") == 18, report
    assert "warning" not in report

    kernels = host.import_file("by_nvcc._cuda_kernels", target)
    if ctypes.util.find_library("cuda") is None:  # it imports with no driver, and says so when asked to do more
        with pytest.raises(RuntimeError, match="CUDA could not load the attention kernel"):
            kernels.load_kernels()


def test_a_failed_build_raises_and_leaves_the_old_module(tmp_path):
    target = tmp_path / "module.so"
    target.write_text("old")
    with pytest.raises(RuntimeError, match="nvcc failed with status 1"):
        BUILD["build"]("false", target, [])
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_cuda_home_comes_before_the_path(tmp_path, monkeypatch):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin" / "nvcc").touch(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert BUILD["find_nvcc"]() == str(tmp_path / "bin" / "nvcc")
