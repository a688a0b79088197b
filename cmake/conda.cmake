find_program(PLANCHA_CONDA NAMES micromamba mamba conda NO_CMAKE_SYSTEM_PATH
             DOC "Takes what the system lacks from conda-forge; OFF to use the system's packages alone")

# plancha_conda_install(PREFIX PACKAGE...): makes an environment of conda-forge's packages, once.
# It leaves no PREFIX if there is no conda client or the client fails.
function(plancha_conda_install prefix)
  if(EXISTS ${prefix}/.packages)
    file(READ ${prefix}/.packages installed)
  endif()
  if(NOT PLANCHA_CONDA OR "${installed}" STREQUAL "${ARGN}")
    return()
  endif()
  list(JOIN ARGN " " names)
  message(NOTICE "Taking ${names} from conda-forge")
  file(REMOVE_RECURSE ${prefix})
  execute_process(
    COMMAND ${PLANCHA_CONDA} create --yes --quiet --prefix ${prefix} --override-channels --channel conda-forge ${ARGN}
    RESULT_VARIABLE failed)
  if(failed)
    file(REMOVE_RECURSE ${prefix})
  else()
    file(WRITE ${prefix}/.packages "${ARGN}")
  endif()
endfunction()

# plancha_stop_for_packages(WHAT): stops with the one command that installs what is missing.
function(plancha_stop_for_packages what)
  file(STRINGS ${PROJECT_SOURCE_DIR}/cmake/debian-packages.txt packages)
  message(FATAL_ERROR "This system lacks ${what}. Put micromamba on PATH, or on Debian or Ubuntu run:\n"
                      "  sudo apt-get install ${packages}")
endfunction()
