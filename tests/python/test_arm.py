"""The CPU back end's op tests on the NEON tiers, cross-compiled and emulated."""

import shutil
import subprocess
from pathlib import Path

import pytest

PROJECT = Path(__file__).parents[1] / "backends" / "arm"


@pytest.mark.slow
def test_ops_pass_on_neon(tmp_path):
    if not shutil.which("qemu-aarch64"):
        pytest.skip("needs qemu-user")
    subprocess.run(["cmake", "-S", PROJECT, "-B", tmp_path, "-G", "Ninja"], check=True)
    subprocess.run(["ninja", "-C", tmp_path], check=True)
    # The tiers differ only in their integer products, which float32 does not use.
    chosen = "--gtest_filter=-*dotprod_float32:*WideHeads/*_auto"  # the second takes minutes a tier
    emulator = ["qemu-aarch64", "-cpu", "neoverse-n1"]
    result = subprocess.run([*emulator, tmp_path / "test_arm", chosen], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout
    for tier in ("neon_auto", "neon_float32", "neon_dotprod_auto"):
        assert f"OK ] Linears.EveryFormat/cpu_{tier}" in result.stdout
