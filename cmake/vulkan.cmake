# Finds a GLSL compiler and Vulkan headers, new enough for cooperative matrices if they can be had.
set(PLANCHA_VULKAN_PREFIX "" CACHE PATH "A folder with bin/glslc and include/vulkan, to use before the system's")

function(plancha_find_vulkan prefix)
  find_program(glslc glslc HINTS ${prefix}/bin NO_CACHE)
  find_path(headers vulkan/vulkan_core.h HINTS ${prefix}/include NO_CACHE)
  set(matrices FALSE)
  if(glslc AND headers)
    set(probe ${PROJECT_BINARY_DIR}/CMakeFiles/matrices.comp)
    file(WRITE ${probe} "#version 460\n#extension GL_KHR_cooperative_matrix : require\nvoid main() {}\n")
    execute_process(COMMAND ${glslc} --target-env=vulkan1.2 ${probe} -o ${probe}.spv
                    RESULT_VARIABLE failed ERROR_QUIET)
    file(STRINGS ${headers}/vulkan/vulkan_core.h declared REGEX "define VK_KHR_cooperative_matrix 1")
    if(declared AND NOT failed)
      set(matrices TRUE)
    endif()
  endif()
  set(PLANCHA_GLSLC ${glslc} PARENT_SCOPE)
  set(PLANCHA_VULKAN_HEADERS ${headers} PARENT_SCOPE)
  set(PLANCHA_MATRIX_KERNELS ${matrices} PARENT_SCOPE)
endfunction()

plancha_find_vulkan("${PLANCHA_VULKAN_PREFIX}")
if(NOT PLANCHA_MATRIX_KERNELS)
  plancha_conda_install(${PROJECT_BINARY_DIR}/vulkan-tools shaderc libvulkan-headers)
  plancha_find_vulkan(${PROJECT_BINARY_DIR}/vulkan-tools)
endif()
if(NOT PLANCHA_GLSLC OR NOT PLANCHA_VULKAN_HEADERS)
  plancha_stop_for_packages("glslc or Vulkan's headers")
elseif(NOT PLANCHA_MATRIX_KERNELS)
  message(NOTICE "Building without the Vulkan tiers 'matrix' and 'fragments': this glslc predates cooperative "
                 "matrices. With micromamba on PATH, a newer one is taken from conda-forge.")
endif()

# plancha_kernel(NAME SOURCE [DEFINITION...]): compiles kernels/SOURCE.comp, and adds it to the lists
# kernel_files, kernel_arrays and kernel_entries.
macro(plancha_kernel name source)
  set(words ${CMAKE_CURRENT_BINARY_DIR}/${name}.inc)
  add_custom_command(
    OUTPUT ${words}
    COMMAND ${PLANCHA_GLSLC} --target-env=vulkan1.2 -mfmt=num -MD -MF ${words}.d ${ARGN}
            ${CMAKE_CURRENT_SOURCE_DIR}/kernels/${source}.comp -o ${words}
    DEPENDS kernels/${source}.comp
    DEPFILE ${words}.d
    COMMENT "Compiling kernel ${name}")
  list(APPEND kernel_files ${words})
  string(APPEND kernel_arrays "constexpr uint32_t k_${name}[] = {\n#include \"${name}.inc\"\n};\n")
  string(APPEND kernel_entries "{\"${name}\", k_${name}}, ")
endmacro()
