# The MPI module, which is loaded only when there is more than one rank. Another MPICH is chosen with
# PKG_CONFIG_PATH. Fedora and openEuler keep theirs out of the usual path.
option(UPDRAFT_MPI "Build the MPI module if MPICH is found" ON)
if(NOT UPDRAFT_MPI)
  return()
endif()

list(APPEND CMAKE_PREFIX_PATH /usr/lib64/mpich)
pkg_check_modules(MPICH QUIET IMPORTED_TARGET mpich)
if(NOT MPICH_FOUND)
  message(STATUS "MPICH was not found, so this build runs one rank only")
  return()
endif()

add_library(updraft_mpi MODULE src/comm/mpi/module.c src/base/credentials.c src/base/error.c src/base/utf8.c)
set_target_properties(updraft_mpi PROPERTIES C_VISIBILITY_PRESET hidden)
target_link_libraries(updraft_mpi PRIVATE PkgConfig::MPICH PkgConfig::LIBRARY_DEPS)
target_link_options(updraft_mpi PRIVATE -Wl,--as-needed)
if(NOT UPDRAFT_SANITIZE) # clang leaves a sanitizer's symbols to the program
  target_link_options(updraft_mpi PRIVATE -Wl,--no-undefined)
endif()
target_compile_definitions(updraft_mpi PRIVATE MPICH_PROGRAMS="${MPICH_PREFIX}/bin")
add_dependencies(updraft updraft_mpi)

# The library looks for the module and the program beside itself, and the tests' programs hold the library.
if(UPDRAFT_TESTS)
  file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
  foreach(name updraft libupdraft_mpi.so)
    file(CREATE_LINK ../${name} ${PROJECT_BINARY_DIR}/tests/${name} SYMBOLIC)
  endforeach()
endif()
