# Set-up shared by ./run, ./check and .ci/run. Every step does nothing when it is already done.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
export PLANCHA_BUILD=${PLANCHA_BUILD:-$root/build}
conda=$(command -v micromamba mamba conda | head -n 1 || true)

# apt_install PACKAGE...: elsewhere than on Debian and its relatives, CMake names what is missing.
apt_install() {
  command -v apt-get >/dev/null || return 0
  local installed package missing=() sudo=()
  installed=$(dpkg-query -W -f '${db:Status-Status}=${Package} ' "$@" 2>/dev/null || true)
  for package; do
    [[ " $installed" == *" installed=$package "* ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || sudo=(sudo)
  echo "Installing ${missing[*]}"
  "${sudo[@]}" apt-get update -qq
  "${sudo[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "${missing[@]}"
}

# conda_install PREFIX PACKAGE...
conda_install() {
  local prefix=$1
  shift
  [[ $(cat "$prefix/.packages" 2>/dev/null) == "$*" ]] && return
  echo "Taking $* from conda-forge"
  rm -rf "$prefix"
  "$conda" create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge "$@"
  echo "$*" >"$prefix/.packages"
}

# install_build_packages EXTRA...
install_build_packages() {
  apt_install ca-certificates $(<"$root/cmake/debian-packages.txt") "$@"
}

# Puts a new enough CMake on PATH. CMake sees to the compiler, in cmake/compiler.cmake.
set_up_cmake() {
  local oldest=3.31 prefix=$PLANCHA_BUILD/cmake
  sort --check=quiet --version-sort <<<"cmake version $oldest"$'\n'"$(cmake --version 2>/dev/null | head -n 1)" && return
  if [[ -z $conda ]]; then
    echo "Plancha needs CMake $oldest and GCC 13 or later: install them, or put micromamba on PATH to have them taken from conda-forge" >&2
    exit 1
  fi
  conda_install "$prefix" cmake
  rm -rf "$prefix"/{include,lib/cmake,lib/pkgconfig} # or CMake would offer its own libraries to the build
  PATH=$prefix/bin:$PATH
}

# configure FOLDER OPTION...
configure() {
  local folder=$1
  shift
  set_up_cmake
  cmake -S "$root" -B "$folder" -G Ninja --log-level=NOTICE "$@"
}

# compiler_of FOLDER: prints the C++ compiler of a configured build.
compiler_of() {
  sed -n 's/^CMAKE_CXX_COMPILER:[A-Z]*=//p' "$1/CMakeCache.txt"
}

install_test_packages() {
  install_build_packages libgmock-dev python3-venv git default-jdk-headless libjna-java
}

# Sets $python: PLANCHA_PYTHON, or an environment in the build folder that has the oracles.
set_up_python() {
  python=${PLANCHA_PYTHON:-$PLANCHA_BUILD/python/bin/python}
  [[ -n ${PLANCHA_PYTHON:-} ]] && return
  local prefix=$PLANCHA_BUILD/python requirements=$root/tests/python/requirements.txt
  cmp -s "$requirements" "$prefix/.requirements" && return
  if [[ -n $conda ]]; then
    # PyPI's torch would bring 4 GB of CUDA libraries.
    conda_install "$prefix" python=3.13 pip pytorch-cpu
  else
    python3 -m venv "$prefix"
  fi
  "$python" -m pip install --quiet --root-user-action=ignore --requirement "$requirements"
  cp "$requirements" "$prefix/.requirements"
}

# Points Vulkan at the software driver, unless PLANCHA_TEST_DEVICE names the devices to test.
# Sets $validation_layer too.
set_up_lavapipe() {
  [[ -n ${PLANCHA_TEST_DEVICE:-} ]] && return
  local prefix=/usr
  if [[ -n $conda ]]; then
    # Debian 12's lavapipe has no cooperative matrices.
    prefix=$PLANCHA_BUILD/lavapipe
    conda_install "$prefix" mesa-lavapipe vulkan-validation-layers
    export VK_LAYER_PATH=$prefix/share/vulkan/explicit_layer.d
    # The manifest names its library without a folder, which would find the system's or none.
    sed -i "s|\"libVkLayer|\"$prefix/lib/libVkLayer|" "$VK_LAYER_PATH"/*validation.json
    # It may also need a newer C++ library than the system's, which our programs have loaded by then.
    export PLANCHA_LAYER_PRELOAD=$prefix/lib/libstdc++.so.6
  else
    apt_install mesa-vulkan-drivers vulkan-validationlayers
  fi
  VK_ICD_FILENAMES=$(echo "$prefix"/share/vulkan/icd.d/lvp_icd*.json)
  export VK_ICD_FILENAMES ALLOW_CPU_VULKAN=1 PLANCHA_TEST_DEVICE=cpu,vulkan
  validation_layer=VK_LAYER_KHRONOS_validation
}
