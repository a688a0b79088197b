# `cmake --install` and CPack: the command, the library, its headers and the package for find_package(plancha).
include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(TARGETS plancha)
install(TARGETS plancha_shared EXPORT plancha INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
if(PLANCHA_CUDA)
  install(TARGETS plancha_cuda_module DESTINATION ${CMAKE_INSTALL_LIBDIR})
  set(cuda_module "$<TARGET_FILE:plancha_cuda_module>")
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS_PRIVATE_DIRS ${CUDAToolkit_LIBRARY_DIR})
endif()
install(DIRECTORY include/plancha TYPE INCLUDE)
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR} RENAME copyright)
install(EXPORT plancha NAMESPACE plancha:: FILE planchaConfig.cmake
        DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/plancha)
write_basic_package_version_file(planchaConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/planchaConfigVersion.cmake DESTINATION ${CMAKE_INSTALL_LIBDIR}/cmake/plancha)

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "Plancha")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_PACKAGE_GENERATE_SHLIBS ON)
set(CPACK_DEBIAN_PACKAGE_DEPENDS ca-certificates)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "libvulkan1, mesa-vulkan-drivers | vulkan-icd")
include(CPack)

# The wheel installs this component alone.
install(CODE "
  set(command \"$<TARGET_FILE:plancha>\")
  set(library \"$<TARGET_FILE:plancha_shared>\")
  set(cuda_module \"${cuda_module}\")
  set(cuda_libraries \"${CUDAToolkit_LIBRARY_DIR}\")
  set(CMAKE_OBJDUMP \"${CMAKE_OBJDUMP}\")
  set(CMAKE_STRIP \"${CMAKE_STRIP}\")
  include(\"${CMAKE_CURRENT_LIST_DIR}/wheel.cmake\")"
  COMPONENT wheel EXCLUDE_FROM_ALL)
