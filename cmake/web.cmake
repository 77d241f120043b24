# Builds the files of web/ into the program, as src/server/web.h declares them. The build runs this same file as
# a script, so no program has to be compiled for the building machine.
if(NOT CMAKE_SCRIPT_MODE_FILE)
  file(GLOB web_files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/web/*)
  add_custom_command(
    OUTPUT ${PROJECT_BINARY_DIR}/web.c
    COMMAND ${CMAKE_COMMAND} -DWEB=${PROJECT_SOURCE_DIR}/web -DOUTPUT=${PROJECT_BINARY_DIR}/web.c -P
            ${CMAKE_CURRENT_LIST_FILE}
    DEPENDS ${web_files} ${CMAKE_CURRENT_LIST_FILE}
    VERBATIM)
  target_sources(updraft_server PRIVATE ${PROJECT_BINARY_DIR}/web.c)
  return()
endif()

cmake_minimum_required(VERSION 3.20)

# The modules become one script, so each comes after those that it imports, and no two may declare one name.
set(modules dom.js api.js inline.js markdown.js settings.js images.js chat.js chart.js monitor.js main.js)

# A browser takes its digests after turning CRLF into LF.
function(read_text name result)
  file(READ "${WEB}/${name}" text)
  string(REPLACE "\r\n" "\n" text "${text}")
  set(${result} "${text}" PARENT_SCOPE)
endfunction()

function(write_digest name text)
  set(alphabet "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/")
  string(SHA256 hex "${text}")
  foreach(bit RANGE 0 252 6)
    math(EXPR start "${bit} / 4")
    string(SUBSTRING "${hex}0" ${start} 2 byte)
    math(EXPR index "(0x${byte} >> (2 - ${bit} % 4)) & 63")
    string(SUBSTRING "${alphabet}" ${index} 1 digit)
    string(APPEND base64 "${digit}")
  endforeach()
  set(code "${code}const char ${name}[] = \"${base64}=\";\n" PARENT_SCOPE)
endfunction()

function(write_text name text)
  string(HEX "${text}" hex)
  string(REPEAT "." 48 line)
  string(REGEX REPLACE "(${line})" "\\1\n" hex "${hex}")
  string(REGEX REPLACE "([0-9a-f][0-9a-f])" "0x\\1," bytes "${hex}")
  set(code "${code}static const unsigned char ${name}_bytes[] = {\n${bytes}};
const ud_text ${name} = {(const char *)${name}_bytes, sizeof ${name}_bytes};\n" PARENT_SCOPE)
endfunction()

foreach(module ${modules})
  read_text(${module} text)
  string(REGEX REPLACE "\nimport [^;]*;" "" text "\n${text}")
  string(APPEND script "${text}")
endforeach()
read_text(style.css style)
read_text(index.html page)
read_text(openapi.json openapi)
string(REPLACE "<link rel=\"stylesheet\" href=\"style.css\">" "<style>${style}</style>" page "${page}")
string(REPLACE " src=\"main.js\">" ">${script}" page "${page}")

set(code "/* Made from web/ by cmake/web.cmake. */\n#include \"server/web.h\"\n")
write_digest(web_style_digest "${style}")
write_digest(web_script_digest "${script}")
write_text(web_page "${page}")
write_text(web_openapi "${openapi}")
file(WRITE "${OUTPUT}" "${code}")
