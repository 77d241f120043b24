# Builds the examples against an installed Updraft: cmake -B build -DCMAKE_PREFIX_PATH=PREFIX
cmake_minimum_required(VERSION 3.16)
project(updraft_examples LANGUAGES C)

find_package(updraft 0.1 REQUIRED)

foreach(name generate experts)
  add_executable(${name} ${name}.c)
  target_link_libraries(${name} PRIVATE updraft::updraft)
endforeach()
