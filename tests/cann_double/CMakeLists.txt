# Stand-ins for CANN's libraries. All state and code is in libcann_double.so; the libraries with CANN's names
# only export symbols that resolve into it.
set_property(DIRECTORY PROPERTY INCLUDE_DIRECTORIES ${CMAKE_CURRENT_SOURCE_DIR}) # nothing from src/
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(home ${PROJECT_BINARY_DIR}/cann-double)

file(GLOB sources CONFIGURE_DEPENDS runtime/*.c nnopbase/*.c operators/*.c hccl/*.c)
add_library(cann_double_core SHARED ${sources})
set_target_properties(cann_double_core PROPERTIES OUTPUT_NAME cann_double LIBRARY_OUTPUT_DIRECTORY ${home})
target_link_libraries(cann_double_core PRIVATE Threads::Threads m)
target_link_options(cann_double_core PRIVATE -Wl,-z,nodelete)
# The inner loops only touch ranges that were checked before, and sanitizers would keep them from vectorizing.
set_source_files_properties(nnopbase/loops.c PROPERTIES COMPILE_OPTIONS "-O3;-fno-sanitize=all")

add_custom_target(cann_double ALL)

# cann_library(FOLDER NAME PART...): FOLDER/libNAME.so, which exports those parts of symbols.def.
function(cann_library folder name)
  string(MAKE_C_IDENTIFIER cann_double_${folder}_${name} target)
  file(RELATIVE_PATH to_core ${home}/${folder} ${home})
  add_library(${target} SHARED exports.c)
  set_target_properties(${target} PROPERTIES OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${home}/${folder}
                                             BUILD_RPATH "$ORIGIN/${to_core}")
  list(TRANSFORM ARGN PREPEND EXPORT_)
  target_compile_definitions(${target} PRIVATE ${ARGN})
  target_link_libraries(${target} PRIVATE cann_double_core)
  add_dependencies(cann_double ${target})
endfunction()

cann_library(lib64 acl_rt RUNTIME)
cann_library(lib64 nnopbase NNOPBASE)
cann_library(lib64 opapi_math MATH)
cann_library(lib64 opapi_nn NN)
cann_library(lib64 opapi_transformer TRANSFORMER)
cann_library(lib64 hccl HCCL)

cann_library(old/lib64 ascendcl RUNTIME)
cann_library(old/lib64 nnopbase NNOPBASE)
cann_library(old/lib64 opapi MATH NN TRANSFORMER)
cann_library(old/lib64 hccl HCCL)
