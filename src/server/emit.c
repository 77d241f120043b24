#include "server/emit.h"

#include <float.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"

/* JSON allows the last three as they are, but Python ends a line at them, which would cut an event in two. */
static bool needs_escape(int32_t code) {
    return code < 0x20 || code == '"' || code == '\\' || code == 0x85 || code == 0x2028 || code == 0x2029;
}

static void emit_escape(struct buffer *out, int32_t code) {
    switch (code) {
    case UTF8_INVALID:
    case UTF8_INCOMPLETE: emit(out, UTF8_REPLACEMENT); break;
    case '"': emit(out, "\\\""); break;
    case '\\': emit(out, "\\\\"); break;
    case '\n': emit(out, "\\n"); break;
    case '\r': emit(out, "\\r"); break;
    case '\t': emit(out, "\\t"); break;
    default: buffer_printf(out, "\\u%04x", (unsigned)code);
    }
}

void emit_escaped(struct buffer *out, const char *text, size_t length) {
    size_t written = 0;
    for (size_t at = 0, size; at < length; at += size) {
        int32_t code;
        size = utf8_decode(text + at, length - at, &code);
        if (!needs_escape(code)) continue;
        buffer_append(out, text + written, at - written);
        emit_escape(out, code);
        written = at + size;
    }
    if (written < length) buffer_append(out, text + written, length - written);
}

void emit_string(struct buffer *out, const char *text, size_t length) {
    emit(out, "\"");
    emit_escaped(out, text, length);
    emit(out, "\"");
}

void emit_integer(struct buffer *out, int64_t value) {
    char digits[20];
    size_t at = sizeof digits;
    uint64_t rest = value < 0 ? -(uint64_t)value : (uint64_t)value;
    do digits[--at] = (char)('0' + rest % 10);
    while (rest /= 10);
    if (value < 0) digits[--at] = '-';
    buffer_append(out, digits + at, sizeof digits - at);
}

/* For the usual logprob, and many times faster than printf: a reply can hold millions, and the loop serves
 * nobody else meanwhile. A float times 10^12 is exact in a double, so the digits are printf's. */
static bool emit_fixed_point(struct buffer *out, float value) {
    const float size = fabsf(value);
    if (size < 1e-3F || size >= 1e6F) return false;
    int decimals = 1;
    double scale = 10;
    for (; (float)(rint(size * scale) / scale) != size; decimals++) scale *= 10;

    char text[24];
    size_t at = sizeof text;
    for (uint64_t rest = (uint64_t)rint(size * scale); rest || decimals >= 0; rest /= 10) {
        text[--at] = (char)('0' + rest % 10);
        if (--decimals == 0) text[--at] = '.';
    }
    if (value < 0) text[--at] = '-';
    buffer_append(out, text + at, sizeof text - at);
    return true;
}

void emit_float(struct buffer *out, float value) {
    if (!isfinite(value)) {
        emit(out, "null");
        return;
    }
    if (emit_fixed_point(out, value)) return;
    /* %g drops trailing zeros, so the first try covers all shorter forms. Clients read a double first. */
    char text[32];
    for (int digits = FLT_DIG; digits <= FLT_DECIMAL_DIG; digits++) {
        snprintf(text, sizeof text, "%.*g", digits, (double)value);
        if ((float)strtod(text, NULL) == value) break;
    }
    emit(out, text);
    if (!strpbrk(text, ".e")) emit(out, ".0");
}

void emit_piece(struct buffer *out, const char *before, const struct buffer *piece, const char *after) {
    out->failed |= piece->failed;
    emit(out, before);
    buffer_append(out, piece->data, piece->length);
    emit(out, after);
}

struct buffer *emit_item(struct buffer *list) {
    if (list->length) emit(list, ",");
    return list;
}

static void emit_error_members(struct buffer *out, int status, const char *message) {
    const char *type = status == 401   ? "authentication_error"
                       : status < 500  ? "invalid_request_error"
                       : status == 503 ? "service_unavailable"
                                       : "server_error";
    emit(out, "\"message\":");
    emit_string(out, message, strlen(message));
    buffer_printf(out, ",\"type\":\"%s\",\"param\":null,\"code\":%d", type, status);
}

void emit_error(struct buffer *out, int status, const char *message) {
    emit(out, "{\"object\":\"error\",");
    emit_error_members(out, status, message);
    emit(out, ",\"error\":{");
    emit_error_members(out, status, message);
    emit(out, "}}");
}
