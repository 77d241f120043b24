cmake_minimum_required(VERSION 3.20)
project(updraft VERSION 0.1.0 LANGUAGES C
        DESCRIPTION "LLM server and engine for CPUs, Ascend NPUs and NVIDIA GPUs")

option(UPDRAFT_TESTS "Build the tests" OFF)
option(UPDRAFT_FUZZ "Build tests/fuzz with libFuzzer, which needs clang" OFF)
option(UPDRAFT_WERROR "Treat warnings as errors" OFF)
option(UPDRAFT_DEVICES_ONLY "Build only the CUDA module and its checker, which need no other library" OFF)
set(UPDRAFT_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE RelWithDebInfo)
endif()
set(CMAKE_C_STANDARD 17)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})

# A fused multiply-add that the compiler chose could differ between a loop's body and its tail, and with it
# the answer.
add_compile_options(-ffp-contract=off -fno-math-errno -Wall -Wextra -Wshadow -Wstrict-prototypes
                    -Wmissing-prototypes -Wformat=2 -Wno-format-nonliteral -Wvla -Wundef)
if(CMAKE_C_COMPILER_ID MATCHES Clang)
  # Unlike GCC, it warns of these even beside designated fields, which is how the tables are written.
  add_compile_options(-Wno-missing-field-initializers)
endif()
add_compile_definitions(_GNU_SOURCE UPDRAFT_VERSION="${PROJECT_VERSION}")
include_directories(include src)
if(UPDRAFT_WERROR)
  add_compile_options(-Werror)
endif()
if(UPDRAFT_SANITIZE)
  add_compile_options(-fsanitize=${UPDRAFT_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer -UNDEBUG)
  add_link_options(-fsanitize=${UPDRAFT_SANITIZE})
endif()

find_package(Threads REQUIRED)

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.c)
file(GLOB_RECURSE program_sources CONFIGURE_DEPENDS src/cli/*.c)
file(GLOB_RECURSE server_sources CONFIGURE_DEPENDS src/server/*.c)
list(REMOVE_ITEM library_sources ${program_sources} ${server_sources})

include(cmake/cpu_levels.cmake)
list(FILTER library_sources EXCLUDE REGEX "${foreign_levels}")
# These are modules, which are loaded when they are needed.
list(FILTER library_sources EXCLUDE REGEX "/src/comm/mpi/|/src/device/cuda/module/")

# This part of the library needs only the C library, so that a card can be checked on a bare machine.
set(device_sources ${library_sources})
list(FILTER device_sources INCLUDE REGEX
     "/src/(base|sample|device/(cpu|cuda|trial))/|/(device/(cases|device|work_notes)|checkpoint/(tensor_read|quant/format)).c$")
list(FILTER device_sources EXCLUDE REGEX "/json_(file|text).c$|/src/sample/grammar/")
list(REMOVE_ITEM library_sources ${device_sources})

function(add_library_part name)
  add_library(${name} STATIC ${ARGN})
  set_target_properties(${name} PROPERTIES POSITION_INDEPENDENT_CODE ON)
  target_compile_options(${name} PRIVATE -fno-semantic-interposition)
endfunction()

add_library_part(updraft_devices ${device_sources})
target_link_libraries(updraft_devices PUBLIC Threads::Threads m ${CMAKE_DL_LIBS})

include(cmake/cuda.cmake)
if(UPDRAFT_DEVICES_ONLY)
  return()
endif()

include(cmake/libraries.cmake)
require_libraries(LIBRARY_DEPS jansson libpcre2-8 libutf8proc libcurl libcrypto yaml-0.1 libjpeg libpng libwebp
                  libwebpdemux)
require_libraries(SERVER_DEPS libevent_core libevent_extra libevent_pthreads)

add_library_part(updraft_library ${library_sources})
target_link_libraries(updraft_library PUBLIC updraft_devices PkgConfig::LIBRARY_DEPS)

# What other programs link: libupdraft.so, which exports the ud_ names alone.
add_library(updraft_shared SHARED $<TARGET_OBJECTS:updraft_library> $<TARGET_OBJECTS:updraft_devices>)
set_target_properties(updraft_shared PROPERTIES OUTPUT_NAME updraft EXPORT_NAME updraft
                      LINK_DEPENDS ${PROJECT_SOURCE_DIR}/cmake/exports.map)
target_link_options(updraft_shared PRIVATE -Wl,--version-script=${PROJECT_SOURCE_DIR}/cmake/exports.map)
target_link_libraries(updraft_shared PRIVATE PkgConfig::LIBRARY_DEPS Threads::Threads m ${CMAKE_DL_LIBS})
add_dependencies(updraft_shared updraft_library)

add_library(updraft_server STATIC ${server_sources})
target_link_libraries(updraft_server PUBLIC updraft_library PkgConfig::SERVER_DEPS)

add_executable(updraft ${program_sources})
target_link_libraries(updraft PRIVATE updraft_server)
if(TARGET updraft_cuda)
  add_dependencies(updraft updraft_cuda)
endif()

include(cmake/web.cmake)
include(cmake/mpi.cmake)

add_executable(bench_experts bench/experts.c)
target_link_libraries(bench_experts PRIVATE updraft_library)
add_executable(bench_steps bench/steps.c)
target_link_libraries(bench_steps PRIVATE updraft_library)
add_executable(example_experts examples/experts.c)
target_link_libraries(example_experts PRIVATE updraft_shared)
add_executable(example_generate examples/generate.c)
target_link_libraries(example_generate PRIVATE updraft_shared)

include(cmake/install.cmake)

if(UPDRAFT_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
