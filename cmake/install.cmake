# What `cmake --install` and a wheel hold. No file names the prefix, so an installed tree can be moved.
set(modules "")
foreach(module mpi cuda)
  if(TARGET updraft_${module})
    list(APPEND modules updraft_${module})
  endif()
endforeach()
add_custom_target(installed_files)
add_dependencies(installed_files updraft updraft_shared ${modules})

# Libraries that were found outside the system's folders must still be found once installed. The build gets the
# same path, since CMake would pad another with an empty entry, which stands for the working folder.
set_target_properties(updraft updraft_shared ${modules} PROPERTIES INSTALL_RPATH_USE_LINK_PATH ON
                      BUILD_WITH_INSTALL_RPATH ON)
set_property(TARGET updraft updraft_shared ${modules} APPEND PROPERTY LINK_OPTIONS -Wl,-z,relro,-z,now)

# A wheel cannot hold links, so there the library has one name.
if(SKBUILD)
  if(TARGET updraft_cuda)
    # Where NVIDIA's wheels, which PyTorch brings along, put cuBLAS.
    set_property(TARGET updraft_cuda APPEND PROPERTY INSTALL_RPATH
                 $ORIGIN/../../nvidia/cu13/lib $ORIGIN/../../nvidia/cublas/lib)
  endif()
  install(TARGETS updraft updraft_shared ${modules} DESTINATION updraft/native)
  return()
endif()

include(GNUInstallDirs)
include(CMakePackageConfigHelpers)
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME main)
set(packaging ${PROJECT_SOURCE_DIR}/packaging)
set(generated ${PROJECT_BINARY_DIR}/packaging)

# ---- The program and its modules ----

# They find one another by lying in one folder, so the command is a link into it.
set(private_folder ${CMAKE_INSTALL_LIBDIR}/updraft)
install(TARGETS updraft DESTINATION ${private_folder})
foreach(module ${modules})
  string(REPLACE updraft_ "" component ${module})
  install(TARGETS ${module} DESTINATION ${private_folder} COMPONENT ${component})
endforeach()
file(RELATIVE_PATH program ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR}/updraft/updraft)
file(MAKE_DIRECTORY ${generated})
file(CREATE_LINK ${program} ${generated}/updraft SYMBOLIC)
install(FILES ${generated}/updraft TYPE BIN)

# ---- The library ----

# The soname changes only if a function is taken away or changes its meaning.
set_target_properties(updraft_shared PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION 0)
install(TARGETS updraft_shared EXPORT updraft INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/updraft TYPE INCLUDE)

set(cmake_folder ${CMAKE_INSTALL_LIBDIR}/cmake/updraft)
install(EXPORT updraft NAMESPACE updraft:: FILE updraft-targets.cmake DESTINATION ${cmake_folder})
write_basic_package_version_file(${generated}/updraft-config-version.cmake COMPATIBILITY SameMajorVersion)
install(FILES ${packaging}/updraft-config.cmake ${generated}/updraft-config-version.cmake DESTINATION ${cmake_folder})

file(RELATIVE_PATH includedir ${CMAKE_INSTALL_FULL_LIBDIR} ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(${packaging}/updraft.pc.in ${generated}/updraft.pc @ONLY)
install(FILES ${generated}/updraft.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)

# ---- Documents ----

# Installs what the program prints when it is given the remaining arguments.
function(install_printed folder name)
  add_custom_command(OUTPUT ${generated}/${name} DEPENDS updraft VERBATIM COMMAND updraft ${ARGN} > ${generated}/${name})
  add_custom_target(print_${name} ALL DEPENDS ${generated}/${name})
  add_dependencies(installed_files print_${name})
  install(FILES ${generated}/${name} DESTINATION ${folder})
endfunction()

if(CMAKE_CROSSCOMPILING AND NOT CMAKE_CROSSCOMPILING_EMULATOR)
  message(STATUS "Without CMAKE_CROSSCOMPILING_EMULATOR, no man page or shell completion is installed")
else()
  install_printed(${CMAKE_INSTALL_MANDIR}/man1 updraft.1 manual)
  install_printed(${CMAKE_INSTALL_DATADIR}/bash-completion/completions updraft.bash completion bash)
  install_printed(${CMAKE_INSTALL_DATADIR}/zsh/site-functions _updraft completion zsh)
  install_printed(${CMAKE_INSTALL_DATADIR}/fish/vendor_completions.d updraft.fish completion fish)
endif()

# Slim images leave out the documents, and Grafana reads this file.
install(FILES docs/grafana.json DESTINATION ${CMAKE_INSTALL_DATADIR}/updraft)

install(FILES README.md LICENSE TYPE DOC)
install(DIRECTORY docs examples TYPE DOC)

include(cmake/deb.cmake)
