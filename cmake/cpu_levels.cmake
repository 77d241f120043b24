# Each instruction level is compiled with its own flags and chosen at run time. Nothing uses -march=native.
set(cpu ${PROJECT_SOURCE_DIR}/src/device/cpu)
set(neon_dot_flags -march=armv8.2-a+dotprod)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(foreign_levels "/device/cpu/neon[^/]*/")
  set(avx2_flags -mavx2 -mfma -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl)
  set_source_files_properties(${cpu}/avx2/kernels.c ${cpu}/avx2/codes.c ${cpu}/avx2/compact.c
                              PROPERTIES COMPILE_OPTIONS "${avx2_flags}")
  set_source_files_properties(${cpu}/avx512/kernels.c ${cpu}/avx512/compact.c
                              PROPERTIES COMPILE_OPTIONS "${avx512_flags}")
  set_source_files_properties(${cpu}/avx512_vnni/codes.c PROPERTIES COMPILE_OPTIONS "${avx512_flags};-mavx512vnni")
  set_source_files_properties(${cpu}/avx512_bf16/kernels.c PROPERTIES COMPILE_OPTIONS "${avx512_flags};-mavx512bf16")
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "aarch64|arm64")
  set(foreign_levels "/device/cpu/avx[^/]*/")
  if(CMAKE_C_COMPILER_ID STREQUAL GNU)
    # Scheduling before registers are allocated hoists a full tile's loads, and spills its sums.
    set_source_files_properties(${cpu}/neon/kernels.c PROPERTIES COMPILE_OPTIONS -fno-schedule-insns)
    list(APPEND neon_dot_flags -fno-schedule-insns)
  endif()
  set_source_files_properties(${cpu}/neon_dot/codes.c PROPERTIES COMPILE_OPTIONS "${neon_dot_flags}")
else()
  set(foreign_levels "/device/cpu/(avx|neon)[^/]*/")
endif()

# The vector kernels take minutes to compile, and ThreadSanitizer's tests run the portable ones.
if(UPDRAFT_SANITIZE STREQUAL thread)
  file(GLOB vector_kernels ${cpu}/avx*/*.c ${cpu}/neon*/*.c)
  set_property(SOURCE ${vector_kernels} APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=thread)
endif()
