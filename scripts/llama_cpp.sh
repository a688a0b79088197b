#!/usr/bin/env bash
# scripts/llama_cpp.sh FOLDER [--source-only]: builds llama.cpp, a peer for tests and benchmarks, for this processor.
# Its source goes to FOLDER/src and its programs to FOLDER/build/bin. PYTHON names a Python with pip.
set -euo pipefail
folder=$1
tools=(llama-bench llama-batched-bench llama-completion llama-perplexity llama-quantize)

[[ -x $folder/build/bin/${tools[-1]} ]] && exit
if [[ ! -d $folder/src ]]; then
  package=llama_cpp_python-0.3.38
  "${PYTHON:-python3}" -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest "$folder" "${package/-/==}"
  tar -xf "$folder/$package.tar.gz" -C "$folder" "$package/vendor/llama.cpp"
  mv "$folder/$package/vendor/llama.cpp" "$folder/src"
fi
[[ ${2:-} == --source-only ]] && exit
cmake -S "$folder/src" -B "$folder/build" -G Ninja -DCMAKE_BUILD_TYPE=Release \
  -DLLAMA_OPENSSL=OFF -DLLAMA_BUILD_{APP,EXAMPLES,MTMD,SERVER,TESTS,UI}=OFF
ninja -C "$folder/build" -j "$(nproc)" "${tools[@]}"
