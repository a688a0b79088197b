"""Builds the libFuzzer targets under ASan and UBSan, and runs each on its seeds and earlier finds.

An input that fails is kept in FOLDER/PARSER; FOLDER/bin/fuzz_PARSER INPUT runs it again.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

from seeds import SEEDS

ROOT = Path(__file__).resolve().parents[2]
FLAGS = "-O1 -gline-tables-only -fsanitize=address,undefined,fuzzer-no-link -fno-sanitize-recover=all"


def gcc_folder(name):
    """Where GCC keeps a file. clang takes its C++ library from there, as the system's may be too old."""
    path = subprocess.check_output([os.getenv("CXX", "c++"), f"-print-file-name={name}"], text=True)
    return Path(path.strip()).resolve().parent


def build(folder, parsers):
    settings = {
        "CMAKE_C_COMPILER": "clang-22",
        "CMAKE_CXX_COMPILER": "clang++-22",
        "CMAKE_BUILD_TYPE": "Fuzz",
        "CMAKE_BUILD_RPATH": gcc_folder("libstdc++.so"),
        "CMAKE_CXX_FLAGS": f"{FLAGS} -D_GLIBCXX_ASSERTIONS --gcc-install-dir={gcc_folder('libgcc.a')}",
        "PLANCHA_TESTS": "ON",
        "PLANCHA_FUZZ": "ON",
    }
    options = [f"-D{name}={value}" for name, value in settings.items()]
    subprocess.run(
        ["cmake", "-S", ROOT, "-B", folder, "-G", "Ninja", "--log-level=NOTICE", *options], check=True
    )
    targets = [f"fuzz_{parser}" for parser in parsers]
    subprocess.run(["ninja", "-C", folder, "--quiet", f"-j{os.cpu_count()}", *targets], check=True)


def fuzz(folder, parser, seconds):
    """Returns whether nothing was found."""
    work = folder / parser
    (work / "corpus").mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(SEEDS[parser](work / "input")):
        (work / "corpus" / f"seed{index}").write_bytes(seed)
    limits = [f"-max_total_time={seconds}", "-max_len=6000", "-timeout=60", "-malloc_limit_mb=256"]
    before = os.times()
    with (work / "log").open("w") as log:
        command = [folder / "bin" / f"fuzz_{parser}", "corpus", "-print_final_stats=1", *limits]
        status = subprocess.run(command, cwd=work, stderr=log).returncode
    busy = sum(os.times()[2:4]) - sum(before[2:4])
    output = (work / "log").read_text(errors="replace")
    runs = re.search(r"number_of_executed_units: (\d+)", output)
    print(f"{parser}: {runs[1] if runs else 'no'} inputs in {busy:.0f} s of processor time", flush=True)
    if status != 0:
        print(output[-6000:], flush=True)
    return status == 0


if __name__ == "__main__":
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("parsers", nargs="*", default=list(SEEDS), help=f"by default {', '.join(SEEDS)}")
    options.add_argument("--seconds", type=int, default=600, help="for each")
    options.add_argument(
        "--folder", type=Path, default=Path(os.getenv("PLANCHA_BUILD", ROOT / "build")) / "fuzz"
    )
    arguments = options.parse_args()
    build(arguments.folder.resolve(), arguments.parsers)
    clean = [fuzz(arguments.folder.resolve(), parser, arguments.seconds) for parser in arguments.parsers]
    sys.exit(not all(clean))
