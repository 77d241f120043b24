# The CUDA module, libupdraft_cuda.so. It is built when nvcc is found, and nothing else needs it.
set(UPDRAFT_CUDA AUTO CACHE STRING "Build the CUDA module: ON, OFF, or AUTO if there is a toolkit")
set(least_cuda 12.3) # in whose graphs kernels may overlap

if(UPDRAFT_CUDA STREQUAL AUTO AND (UPDRAFT_SANITIZE OR CMAKE_CROSSCOMPILING) OR NOT UPDRAFT_CUDA)
  return()
endif()
find_package(CUDAToolkit ${least_cuda} QUIET)
if(TARGET CUDA::cublasLt AND NOT CMAKE_CUDA_COMPILER)
  # A toolkit refuses host compilers that are newer than itself, which must not stop the ordinary build.
  set(ENV{CUDACXX} ${CUDAToolkit_NVCC_EXECUTABLE})
  include(CheckLanguage)
  check_language(CUDA)
endif()
if(NOT TARGET CUDA::cublasLt OR NOT CMAKE_CUDA_COMPILER)
  unset(CMAKE_CUDA_COMPILER CACHE) # so that the next run looks again
  if(NOT UPDRAFT_CUDA STREQUAL AUTO)
    message(FATAL_ERROR "The CUDA module needs cuBLAS and a working nvcc, of CUDA ${least_cuda} or later; put nvcc on the PATH")
  endif()
  return()
endif()

if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  set(CMAKE_CUDA_ARCHITECTURES "80-real;90" CACHE STRING "Later cards compile the last at their first start")
endif()
enable_language(CUDA)

# The kernels are a library of their own, since the warnings for C mean nothing to nvcc.
file(GLOB kernel_sources CONFIGURE_DEPENDS src/device/cuda/kernels/*.cu)
add_library(cuda_kernels STATIC ${kernel_sources})
set_target_properties(cuda_kernels PROPERTIES POSITION_INDEPENDENT_CODE ON CUDA_STANDARD 17
                      COMPILE_OPTIONS "-lineinfo;$<$<BOOL:${UPDRAFT_WERROR}>:--Werror=all-warnings>")

file(GLOB module_sources CONFIGURE_DEPENDS src/device/cuda/module/*.c)
add_library(updraft_cuda MODULE ${module_sources})
set_target_properties(updraft_cuda PROPERTIES C_VISIBILITY_PRESET hidden)
# CMake takes nvcc's own folders for the system's, though the loader may not know them.
if(NOT CUDAToolkit_LIBRARY_DIR IN_LIST CMAKE_C_IMPLICIT_LINK_DIRECTORIES)
  set_target_properties(updraft_cuda PROPERTIES INSTALL_RPATH ${CUDAToolkit_LIBRARY_DIR} BUILD_WITH_INSTALL_RPATH ON)
endif()
target_link_options(updraft_cuda PRIVATE -Wl,--exclude-libs,ALL -Wl,--no-undefined)
target_link_libraries(updraft_cuda PRIVATE cuda_kernels updraft_devices CUDA::cublasLt CUDA::cudart_static)

file(GLOB checker_sources CONFIGURE_DEPENDS tests/cuda/*.c)
add_executable(cuda_checker ${checker_sources})
target_include_directories(cuda_checker PRIVATE tests)
target_link_libraries(cuda_checker PRIVATE updraft_devices)
add_dependencies(cuda_checker updraft_cuda)
