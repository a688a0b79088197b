# Runs before project(). Unless the user names a C++ compiler, it takes the system's if that is new enough, and else
# conda-forge's GCC. CUDA hosts have GCC 13, the first with std::format.
set(oldest_gcc 13)
set(PLANCHA_CONDA_GCC "" CACHE STRING "Build with this version of conda-forge's GCC, whatever the system has")

function(plancha_is_new_enough result compiler)
  execute_process(COMMAND ${compiler} -dumpversion OUTPUT_VARIABLE version)
  if(version VERSION_LESS oldest_gcc)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()

# Writes PREFIX/g++, which runs that environment's GCC against the system's C library and other libraries.
function(plancha_write_conda_compiler prefix)
  file(GLOB compiler ${prefix}/bin/*-conda-linux-gnu-g++)
  execute_process(COMMAND cc -print-multiarch OUTPUT_VARIABLE multiarch OUTPUT_STRIP_TRAILING_WHITESPACE)
  execute_process(COMMAND cc -print-file-name=crt1.o OUTPUT_VARIABLE start_file)
  cmake_path(NORMAL_PATH start_file)
  cmake_path(GET start_file PARENT_PATH c_library)
  file(CONFIGURE OUTPUT ${prefix}/g++ @ONLY CONTENT [[#!/bin/sh
exec "@compiler@" --sysroot=/ -idirafter /usr/include/@multiarch@ -B@c_library@ -Xlinker "-rpath=@prefix@/lib" "$@"
]])
  file(CHMOD ${prefix}/g++ PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE WORLD_READ WORLD_EXECUTE)
endfunction()

if(CMAKE_CXX_COMPILER OR CMAKE_TOOLCHAIN_FILE OR (DEFINED ENV{CXX} AND NOT PLANCHA_CONDA_GCC))
  return()
elseif(NOT PLANCHA_CONDA_GCC)
  find_program(CMAKE_CXX_COMPILER NAMES c++ g++ g++-16 g++-15 g++-14 g++-13 VALIDATOR plancha_is_new_enough)
  if(CMAKE_CXX_COMPILER)
    return()
  endif()
  set(PLANCHA_CONDA_GCC 16 CACHE STRING "Build with this version of conda-forge's GCC" FORCE)
endif()

set(prefix ${CMAKE_BINARY_DIR}/gcc)
cmake_host_system_information(RESULT processor QUERY OS_PLATFORM)
string(REPLACE x86_64 64 processor ${processor})
plancha_conda_install(${prefix} gxx_impl_linux-${processor}=${PLANCHA_CONDA_GCC})
if(NOT EXISTS ${prefix})
  unset(PLANCHA_CONDA_GCC CACHE)
  unset(CMAKE_CXX_COMPILER CACHE)
  # The leading space keeps CMake from wrapping the line.
  message(FATAL_ERROR " Plancha needs GCC ${oldest_gcc} or later: install it, or put micromamba on PATH to have it taken from conda-forge")
endif()
plancha_write_conda_compiler(${prefix})
set(CMAKE_CXX_COMPILER ${prefix}/g++ CACHE FILEPATH "The C++ compiler" FORCE)
