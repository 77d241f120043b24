require_libraries(CMOCKA cmocka)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
include_directories(.)

# Each file in unit/ is a cmocka program.
file(GLOB unit_tests CONFIGURE_DEPENDS unit/test_*.c)
foreach(source ${unit_tests})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE updraft_library PkgConfig::CMOCKA)
  add_test(NAME ${name} COMMAND ${name})
endforeach()

# Each file in tools/ is a program through which the Python tests reach one part of the library.
file(GLOB tools CONFIGURE_DEPENDS tools/*.c)
foreach(source ${tools})
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE updraft_library)
endforeach()

add_subdirectory(cann_double)
add_subdirectory(faults)
add_subdirectory(fuzz)
add_subdirectory(kernels)

# 0.75 * 2 silu(1) and 0.25 * silu(2); then 7 silu(7), twice.
add_test(NAME example_experts COMMAND example_experts)
set_tests_properties(example_experts PROPERTIES PASS_REGULAR_EXPRESSION "^1.097 0.440, 48.955 48.955")
