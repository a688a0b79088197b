"""The core C++ tests under ASan and UBSan, in a build of their own."""

import os
import subprocess

import pytest

from conftest import BUILD, ROOT

SUITES = ("checkpoint", "text", "chat", "engine")
FLAGS = "-g1 -fsanitize=address,undefined -fno-sanitize-recover=all"


@pytest.mark.slow
def test_core_suites_are_clean():
    folder = BUILD / "sanitized"
    settings = ["PLANCHA_TESTS=ON", "PLANCHA_CUDA=OFF", f"PLANCHA_VULKAN_PREFIX={BUILD / 'vulkan-tools'}"]
    settings += ["CMAKE_UNITY_BUILD=ON", "CMAKE_BUILD_TYPE=None", f"CMAKE_CXX_FLAGS={FLAGS}"]
    for command in (
        ["cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", *(f"-D{setting}" for setting in settings)],
        ["ninja", "-C", folder, f"-j{os.cpu_count()}", *(f"test_{suite}" for suite in SUITES)],
        ["ctest", "--test-dir", folder, "--output-on-failure", "-R", f"^({'|'.join(SUITES)})$"],
    ):
        done = subprocess.run(
            command, env=os.environ | {"PLANCHA_TEST_DEVICE": "cpu"}, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-6000:] + done.stderr
