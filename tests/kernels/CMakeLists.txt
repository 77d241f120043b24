# The kernel checker: natively, and for the levels that this machine cannot run, under emulation.
file(GLOB checker_sources CONFIGURE_DEPENDS *.c)
add_executable(checker ${checker_sources})
target_link_libraries(checker PRIVATE updraft_library)
add_test(NAME kernels COMMAND checker)

function(add_skipped_test name reason)
  add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} -E echo "skipped: ${reason}")
  set_tests_properties(${name} PROPERTIES SKIP_REGULAR_EXPRESSION "skipped")
endfunction()

# An Arm machine runs NEON natively. Emulation under a sanitizer would check nothing new, slowly.
if(NOT CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64" OR UPDRAFT_SANITIZE)
  return()
endif()

file(GLOB device_sources CONFIGURE_DEPENDS ${cpu}/*.c ${cpu}/portable/*.c ${PROJECT_SOURCE_DIR}/src/device/device.c
     ${PROJECT_SOURCE_DIR}/src/checkpoint/quant/format.c ${PROJECT_SOURCE_DIR}/src/checkpoint/tensor_view.c
     ${PROJECT_SOURCE_DIR}/src/checkpoint/tensor_read.c)
file(GLOB base_sources CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/src/base/*.c)
list(FILTER base_sources EXCLUDE REGEX "json[^/]*$")

# AVX-512 through SIMDe. These objects take the place of the library's own when the program is linked.
find_path(SIMDE_INCLUDE_DIR simde/x86/avx512/dpbf16.h)
file(STRINGS /proc/cpuinfo has_avx2 REGEX " avx2 " LIMIT_COUNT 1)
if(SIMDE_INCLUDE_DIR AND has_avx2)
  set(emulated_sources ${cpu}/avx512/kernels.c ${cpu}/avx512/compact.c ${cpu}/avx512_vnni/codes.c
                       ${cpu}/avx512_bf16/kernels.c)
  add_executable(checker_avx512 ${checker_sources} ${emulated_sources} ${cpu}/levels.c)
  set_source_files_properties(${emulated_sources} PROPERTIES
    COMPILE_OPTIONS "${avx2_flags};-O1;-g0;-Wno-psabi;-I${CMAKE_CURRENT_SOURCE_DIR}/simde")
  set_source_files_properties(${cpu}/levels.c PROPERTIES COMPILE_OPTIONS "-D__builtin_cpu_supports(feature)=1")
  set_target_properties(checker_avx512 PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  target_link_libraries(checker_avx512 PRIVATE updraft_library)
  # The VNNI kernels are checked as part of the level above theirs.
  add_test(NAME kernels_avx512_emulated COMMAND checker_avx512 --only avx512 --skip avx512-vnni --best avx512-bf16)
else()
  add_skipped_test(kernels_avx512_emulated "it needs SIMDe, and a processor with AVX2")
endif()

# NEON, cross-built and run under qemu.
find_program(ARM_COMPILER aarch64-linux-gnu-gcc)
find_program(QEMU_ARM qemu-aarch64)
if(ARM_COMPILER AND QEMU_ARM)
  set(arm_sources ${checker_sources} ${device_sources} ${base_sources} ${cpu}/neon/kernels.c)
  file(GLOB_RECURSE arm_headers CONFIGURE_DEPENDS *.h ${PROJECT_SOURCE_DIR}/src/device/*.h
       ${PROJECT_SOURCE_DIR}/src/base/*.h ${PROJECT_SOURCE_DIR}/src/checkpoint/*.h)
  get_directory_property(flags COMPILE_OPTIONS)
  get_directory_property(includes INCLUDE_DIRECTORIES)
  list(TRANSFORM includes PREPEND -I)
  set(checker_neon ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/checker_neon)
  set(arm_compile ${ARM_COMPILER} -std=gnu17 -O2 -fno-schedule-insns -D_GNU_SOURCE ${flags} ${includes})
  add_custom_command(OUTPUT neon_dot.o DEPENDS ${cpu}/neon_dot/codes.c ${arm_headers} VERBATIM
    COMMAND ${arm_compile} ${neon_dot_flags} -c ${cpu}/neon_dot/codes.c -o neon_dot.o)
  add_custom_command(OUTPUT ${checker_neon} DEPENDS ${arm_sources} ${arm_headers} neon_dot.o VERBATIM
    COMMENT "Cross-building the checker for Arm"
    COMMAND ${arm_compile} ${arm_sources} neon_dot.o -static -pthread -lm -o ${checker_neon})
  add_custom_target(checker_neon_build ALL DEPENDS ${checker_neon})
  add_test(NAME kernels_neon_emulated COMMAND ${QEMU_ARM} -cpu neoverse-n1 ${checker_neon} --cases 60 --only neon-dot --best neon-dot)
  add_test(NAME kernels_without_neon_dot COMMAND ${QEMU_ARM} -cpu cortex-a72 ${checker_neon} --cases 10 --check quantized --only neon --best neon)
else()
  add_skipped_test(kernels_neon_emulated "it needs aarch64-linux-gnu-gcc and qemu-aarch64")
endif()

# The same program must start on an old processor, and choose by itself.
find_program(QEMU_X86 qemu-x86_64)
if(QEMU_X86)
  add_test(NAME kernels_without_avx COMMAND ${QEMU_X86} -cpu Nehalem $<TARGET_FILE:checker> --cases 3 --best portable)
else()
  add_skipped_test(kernels_without_avx "it needs qemu-x86_64")
endif()
