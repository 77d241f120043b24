/* The files of web/, as cmake/web.cmake builds them into the program. */
#pragma once

#include "updraft/updraft.h"

/* index.html, with its style and script inside it. */
extern const ud_text web_page;

/* The SHA-256 of each of those two, in base64. */
extern const char web_style_digest[], web_script_digest[];

/* openapi.json: the part of the API's description that no table holds. */
extern const ud_text web_openapi;
