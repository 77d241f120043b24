# CPack's Debian packages. Each module has its own, so that the server depends on neither MPICH nor CUDA.
set(CPACK_PACKAGE_CONTACT "Updraft maintainers <maintainers@updraft.example>" CACHE STRING "The packages' Maintainer")
set(debian ${packaging}/debian)

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_DIRECTORY ${PROJECT_BINARY_DIR}/dist)
set(CPACK_STRIP_FILES ON)
set(CPACK_VERBATIM_VARIABLES ON)
set(CPACK_PRE_BUILD_SCRIPTS ${debian}/policy.cmake)
set(CMAKE_INSTALL_DEFAULT_DIRECTORY_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE GROUP_READ GROUP_EXECUTE
    WORLD_READ WORLD_EXECUTE)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_COMPRESSION_TYPE xz)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)

set(CPACK_DEBIAN_MAIN_PACKAGE_NAME updraft)
set(CPACK_DEBIAN_MAIN_DESCRIPTION "Updraft takes SGLang's flags, speaks its HTTP API and OpenAI's, and loads
Hugging Face checkpoints as published. This package holds the program, a
systemd service, and the C library with its headers.")
set(CPACK_DEBIAN_MAIN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_MAIN_PACKAGE_RECOMMENDS ca-certificates)
set(CPACK_DEBIAN_MAIN_PACKAGE_SUGGESTS "poppler-utils, updraft-mpi, updraft-cuda")
foreach(name conffiles postinst prerm postrm shlibs triggers)
  configure_file(${debian}/${name} ${generated}/debian/${name} @ONLY)
  list(APPEND CPACK_DEBIAN_MAIN_PACKAGE_CONTROL_EXTRA ${generated}/debian/${name})
endforeach()

set(CPACK_DEBIAN_MPI_DESCRIPTION "This package holds the module with which Updraft runs a model over several
ranks, on one host or many.")
set(CPACK_DEBIAN_MPI_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_MPI_PACKAGE_DEPENDS "updraft (= ${PROJECT_VERSION}), mpich")

# cuBLAS has a different package in each of NVIDIA's and Debian's repositories, or none.
set(CPACK_DEBIAN_CUDA_DESCRIPTION "This package holds the module for NVIDIA GPUs. It needs NVIDIA's driver, and
the cuBLAS of CUDA ${CUDAToolkit_VERSION_MAJOR}.")
set(CPACK_DEBIAN_CUDA_PACKAGE_DEPENDS "updraft (= ${PROJECT_VERSION}), libc6, libgcc-s1, libstdc++6")

include(CPack)
