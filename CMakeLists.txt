cmake_minimum_required(VERSION 3.20)
project(updraft VERSION 0.1.0 LANGUAGES C)

option(UPDRAFT_TESTS "Build the tests" OFF)
option(UPDRAFT_WERROR "Treat warnings as errors" OFF)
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
find_package(PkgConfig REQUIRED)
pkg_check_modules(LIBRARY_DEPS REQUIRED IMPORTED_TARGET jansson libpcre2-8 libutf8proc libcurl libcrypto yaml-0.1)
pkg_check_modules(SERVER_DEPS REQUIRED IMPORTED_TARGET libevent_core libevent_extra libevent_pthreads)

file(GLOB_RECURSE library_sources CONFIGURE_DEPENDS src/*.c)
file(GLOB_RECURSE program_sources CONFIGURE_DEPENDS src/cli/*.c src/server/*.c)
list(REMOVE_ITEM library_sources ${program_sources})

include(cmake/cpu_levels.cmake)
list(FILTER library_sources EXCLUDE REGEX "${foreign_levels}")

add_library(updraft_library STATIC ${library_sources})
set_target_properties(updraft_library PROPERTIES OUTPUT_NAME updraft)
target_link_libraries(updraft_library PUBLIC PkgConfig::LIBRARY_DEPS Threads::Threads m)

add_executable(updraft ${program_sources})
target_link_libraries(updraft PRIVATE updraft_library PkgConfig::SERVER_DEPS)

# Each file in bench/ and examples/ is a program, such as bench_experts.
foreach(folder bench examples)
  file(GLOB sources CONFIGURE_DEPENDS ${folder}/*.c)
  foreach(source ${sources})
    get_filename_component(name ${source} NAME_WE)
    add_executable(${folder}_${name} ${source})
    target_link_libraries(${folder}_${name} PRIVATE updraft_library)
  endforeach()
endforeach()

if(UPDRAFT_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
