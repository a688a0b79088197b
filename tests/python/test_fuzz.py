import shutil
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("clang++-22"), reason="libFuzzer needs clang 22")
def test_a_minute_of_fuzzing_each_parser_finds_nothing():
    subprocess.run(
        [sys.executable, Path(__file__).parents[1] / "fuzz" / "run.py", "--seconds=60"], check=True
    )
