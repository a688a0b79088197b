# Run at install time: puts `command` and `library` into the Python package, with the libraries that a plain
# system lacks. Those are renamed, so that they never stand in for the copies that Python or torch load.
cmake_policy(VERSION 3.31...4.4)
find_program(patchelf patchelf REQUIRED)
set(package ${CMAKE_INSTALL_PREFIX}/plancha)
file(MAKE_DIRECTORY ${package}/bin ${package}/lib)

# Our binaries hold their own libstdc++. The libraries bundled with them use the system's, as Vulkan's drivers do.
file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${command} LIBRARIES ${library}
     RESOLVED_DEPENDENCIES_VAR dependencies
     PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|dl|gcc_s|m|pthread|resolv|rt|stdc\\+\\+)\\.so")

foreach(dependency ${dependencies})
  cmake_path(GET dependency FILENAME name)
  list(APPEND renames --replace-needed ${name} plancha-${name})
endforeach()

# bundle(FILE DESTINATION [PATCHELF_OPTION...])
function(bundle file destination)
  execute_process(COMMAND ${CMAKE_STRIP} --strip-unneeded -o ${destination} ${file} COMMAND_ERROR_IS_FATAL ANY)
  # One edit a run: patchelf can damage a file when it combines them.
  foreach(edit "${renames}" "--set-rpath;$ORIGIN/../lib" "${ARGN}")
    if(edit)
      execute_process(COMMAND ${patchelf} ${edit} ${destination} COMMAND_ERROR_IS_FATAL ANY)
    endif()
  endforeach()
endfunction()

bundle(${command} ${package}/bin/plancha)
bundle(${library} ${package}/lib/libplancha.so)
if(cuda_module)  # cuBLASLt, at 500 MB, stays where the toolkit has it
  cmake_path(GET cuda_module FILENAME name)
  bundle(${cuda_module} ${package}/lib/${name} --set-rpath "$ORIGIN:${cuda_libraries}")
endif()
foreach(dependency ${dependencies})
  cmake_path(GET dependency FILENAME name)
  bundle(${dependency} ${package}/lib/plancha-${name} --set-soname plancha-${name})
endforeach()
