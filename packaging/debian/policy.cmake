# Run by CPack on the staged files. Adds the service, and lays the rest out as Debian's policy asks.
set(here ${CMAKE_CURRENT_LIST_DIR})

function(compress path)
  execute_process(COMMAND gzip -9 --no-name --force ${path} COMMAND_ERROR_IS_FATAL ANY)
endfunction()

execute_process(COMMAND sh -c [[date --utc --rfc-email --date "@${SOURCE_DATE_EPOCH:-$(date +%s)}"]]
                OUTPUT_VARIABLE date OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
foreach(component ${CPACK_COMPONENTS_ALL})
  string(REPLACE -main "" package updraft-${component})
  set(documents ${CPACK_TEMPORARY_DIRECTORY}/${component}/usr/share/doc/${package})
  configure_file(${here}/copyright ${documents}/copyright NO_SOURCE_PERMISSIONS COPYONLY)
  configure_file(${here}/changelog ${documents}/changelog NO_SOURCE_PERMISSIONS @ONLY)
  compress(${documents}/changelog)
  string(REGEX REPLACE "mpi|cuda" module kind ${component})
  configure_file(${here}/${kind}.overrides ${documents}/../../lintian/overrides/${package} NO_SOURCE_PERMISSIONS @ONLY)
endforeach()

set(root ${CPACK_TEMPORARY_DIRECTORY}/main)
set(share ${root}/usr/share)
file(REMOVE ${share}/doc/updraft/LICENSE)
compress(${share}/man/man1/updraft.1)
file(RENAME ${share}/zsh/site-functions ${share}/zsh/vendor-completions)
configure_file(${here}/../updraft.service ${root}/lib/systemd/system/updraft.service NO_SOURCE_PERMISSIONS COPYONLY)
configure_file(${here}/../config.yaml ${root}/etc/updraft/config.yaml FILE_PERMISSIONS OWNER_READ OWNER_WRITE COPYONLY)
# Whatever the builder's umask.
execute_process(COMMAND find ${CPACK_TEMPORARY_DIRECTORY} -type d -exec chmod 755 {} + COMMAND_ERROR_IS_FATAL ANY)
execute_process(COMMAND find ${CPACK_TEMPORARY_DIRECTORY} -name *.gz -exec chmod 644 {} + COMMAND_ERROR_IS_FATAL ANY)
