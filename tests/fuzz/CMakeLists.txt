# One program holds every target. It gets its main from libFuzzer, or else from replay.c.
file(GLOB sources CONFIGURE_DEPENDS *.c)
if(UPDRAFT_FUZZ)
  list(FILTER sources EXCLUDE REGEX "/replay.c$")
else()
  list(FILTER sources EXCLUDE REGEX "/(libfuzzer|mutate).c$")
endif()
add_executable(fuzz ${sources})
set_target_properties(fuzz PROPERTIES OUTPUT_NAME fuzz_targets)
target_link_libraries(fuzz PRIVATE updraft_server)
if(NOT UPDRAFT_FUZZ)
  return()
endif()
target_link_options(fuzz PRIVATE -fsanitize=fuzzer)

function(add_options pattern)
  file(GLOB_RECURSE files ${PROJECT_SOURCE_DIR}/src/*.c)
  list(FILTER files INCLUDE REGEX "/src/(${pattern})")
  set_property(SOURCE ${files} DIRECTORY ${PROJECT_SOURCE_DIR} APPEND PROPERTY COMPILE_OPTIONS ${ARGN})
endfunction()

# Only what reads input guides the search.
add_options("base/(json_file|file|utf8)|checkpoint|engine/(request|media)|sample/grammar|server|settings|text"
            -fsanitize=fuzzer-no-link)
# The kernels would take minutes to compile with sanitizers, and no target runs any but the portable ones.
add_options("device/" -fno-sanitize=all)
add_options("device/(ascend|cuda|cpu/(avx|neon))" -O0)
