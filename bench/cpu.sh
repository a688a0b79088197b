#!/usr/bin/env bash
# bench/cpu.sh [PART...]: builds Plancha and its CPU peers, then runs bench/cpu.py. With no part it runs them
# all, and bench/tokenizer.py. LLAMA_CPP names the folder for llama.cpp.
set -euo pipefail
source "$(dirname "$0")/../scripts/setup.sh"
export LLAMA_CPP=${LLAMA_CPP:-$PLANCHA_BUILD/llama.cpp} PYTHONPATH=$root/python

install_test_packages
set_up_python
"$python" -m pip install --quiet --root-user-action=ignore onnxruntime ctranslate2
configure "$PLANCHA_BUILD"
ninja -C "$PLANCHA_BUILD" -j "$(nproc)" plancha plancha_shared

PYTHON=$python "$root/scripts/llama_cpp.sh" "$LLAMA_CPP"
# The same programs are held to AVX2 by loading this build of their kernels.
cmake -S "$LLAMA_CPP/src" -B "$LLAMA_CPP/avx2" -G Ninja -DCMAKE_BUILD_TYPE=Release --log-level=ERROR \
  -DGGML_NATIVE=OFF -DGGML_AVX2=ON -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_{APP,EXAMPLES,MTMD,SERVER,TESTS,UI}=OFF
ninja -C "$LLAMA_CPP/avx2" -j "$(nproc)" ggml-cpu

"$python" "$root/bench/cpu.py" "$@"
(($#)) || "$python" "$root/bench/tokenizer.py"
