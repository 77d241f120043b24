find_package(PkgConfig)

# Makes the target PkgConfig::NAME, or stops with the command that installs this system's packages.
function(require_libraries name)
  if(PKG_CONFIG_FOUND)
    pkg_check_modules(${name} IMPORTED_TARGET ${ARGN})
  endif()
  if(${name}_FOUND)
    return()
  endif()
  set(purpose build)
  if(UPDRAFT_TESTS)
    set(purpose test)
  endif()
  execute_process(COMMAND sh ${PROJECT_SOURCE_DIR}/tools/setup.sh --check ${purpose} ERROR_VARIABLE advice)
  list(JOIN ARGN ", " libraries)
  # The leading space keeps CMake from wrapping the command.
  message(FATAL_ERROR "Updraft needs pkg-config, and the development files of ${libraries}.\n ${advice}")
endfunction()
