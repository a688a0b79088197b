"""How the scripts and CMake choose their tools, mostly beside stand-ins for old or missing ones."""

import os
import shutil
import subprocess

import pytest

from conftest import BUILD, ROOT


@pytest.fixture
def tools(tmp_path):
    """tools({name: script}): a folder of programs, to go first on PATH."""

    def write(scripts):
        folder = tmp_path / "bin"
        folder.mkdir()
        for name, script in scripts.items():
            (folder / name).write_text(f"#!/bin/sh\n{script}\n")
            (folder / name).chmod(0o755)
        return folder

    return write


def start(command, **environment):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("PLANCHA_")}
    merged = {name: str(value) for name, value in (inherited | environment).items() if value}
    return subprocess.run(command, env=merged, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def configure(folder, *options, **environment):
    shaders = f"-DPLANCHA_VULKAN_PREFIX={BUILD / 'vulkan-tools'}"
    return start(["cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", shaders, *options], **environment)


def test_run_stops_with_one_line_at_an_old_cmake(tools, tmp_path):
    folder = tools({"cmake": "echo cmake version 3.25.1"})
    for name in ("bash", "dirname", "head", "sort"):
        (folder / name).symlink_to(shutil.which(name))
    done = start([ROOT / "run", "devices"], PATH=folder, PLANCHA_BUILD=tmp_path)
    assert done.returncode == 1
    (line,) = done.stdout.splitlines()
    assert "CMake 3.31" in line
    assert "micromamba" in line


def test_cmake_stops_at_an_old_compiler_with_no_conda_client(tools, tmp_path):
    folder = tools({"c++": "echo 12"})
    only = [
        f"-DCMAKE_PROGRAM_PATH={folder}",
        *(f"-DCMAKE_FIND_USE_{kind}_PATH=OFF" for kind in ("SYSTEM_ENVIRONMENT", "CMAKE_SYSTEM")),
    ]
    done = configure(tmp_path / "build", *only, "-DPLANCHA_CONDA=OFF", CXX=None)
    assert done.returncode == 1
    assert "needs GCC 13 or later: install it, or put micromamba on PATH" in done.stdout


@pytest.mark.parametrize(("arguments", "large"), [([], ""), (["--full"], "1")])
def test_only_the_full_check_adds_real_sizes(tools, tmp_path, arguments, large):
    idle = dict.fromkeys(("apt-get", "sudo", "ninja"), "")
    report = dict.fromkeys(("ctest", "python"), 'echo "${0##*/}=$PLANCHA_TEST_LARGE."')
    folder = tools(idle | report | {"cmake": "echo cmake version 4.4.0"})
    (tmp_path / "CMakeCache.txt").touch()
    settings = {"PLANCHA_BUILD": tmp_path, "PLANCHA_PYTHON": "python", "PLANCHA_TEST_DEVICE": "cpu"}
    done = start([ROOT / "check", *arguments], PATH=f"{folder}:{os.defpath}", **settings)
    assert done.stdout.splitlines()[-2:] == [f"ctest={large}.", f"python={large}."]


def test_a_card_is_passed_over_if_nvcc_accepts_no_compiler(tools, tmp_path):
    nvcc = '[ "$1" = --list-gpu-code ] && echo sm_90'
    folder = tools({"nvcc": nvcc, "nvidia-smi": "echo 9.0"})
    path, found = f"{folder}:{os.environ['PATH']}", f"-DPLANCHA_NVCC={folder / 'nvcc'}"
    detected = configure(tmp_path / "build", found, PATH=path, CUDAHOSTCXX=None)
    assert detected.returncode == 0, detected.stdout
    assert "Building without CUDA" in detected.stdout
    demanded = configure(tmp_path / "build", "-DPLANCHA_CUDA=ON", PATH=path, CUDAHOSTCXX=None)
    assert demanded.returncode == 1
    assert "CUDAHOSTCXX" in demanded.stdout


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("micromamba"), reason="takes GCC 13 from conda-forge")
def test_gcc_13_builds_everything_with_no_warnings(tmp_path):
    options = "-DPLANCHA_CONDA_GCC=13", "-DPLANCHA_TESTS=ON", "-DCMAKE_COMPILE_WARNING_AS_ERROR=ON"
    configured = configure(tmp_path, *options)
    assert "The CXX compiler identification is GNU 13." in configured.stdout
    for command in (
        ["ninja", "-C", tmp_path, f"-j{os.cpu_count()}"],
        ["ctest", "--test-dir", tmp_path, "--output-on-failure", "-R", "^(checkpoint|text|chat|engine)$"],
    ):
        done = start(command, PLANCHA_TEST_DEVICE="cpu")
        assert done.returncode == 0, done.stdout[-8000:]
