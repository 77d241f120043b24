# It stands in front of a sanitizer's runtime, so it is built without one.
file(GLOB injector_sources CONFIGURE_DEPENDS injector/*.c)
add_library(fault_injector MODULE ${injector_sources})
target_compile_options(fault_injector PRIVATE -fno-sanitize=all -fno-builtin -ftls-model=initial-exec)
set_target_properties(fault_injector PROPERTIES LINK_OPTIONS "" LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
target_link_libraries(fault_injector PRIVATE Threads::Threads ${CMAKE_DL_LIBS})

add_executable(library_user library_user.c)
target_link_libraries(library_user PRIVATE updraft_library)
