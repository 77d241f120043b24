#include "base/utf8.h"

#include <string.h>

size_t utf8_decode(const char *text, size_t length, int32_t *code) {
    const uint8_t *bytes = (const uint8_t *)text;
    uint8_t lead = bytes[0];
    *code = lead < 0x80 ? lead : UTF8_INVALID;
    if (lead < 0xC2 || lead > 0xF4) return 1;

    size_t size = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
    /* The second byte's range rules out overlong forms, surrogates and values past U+10FFFF. */
    uint8_t low = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
    uint8_t high = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
    int32_t value = lead & (0x7F >> size);
    for (size_t i = 1; i < size; i++, low = 0x80, high = 0xBF) {
        if (i == length) *code = UTF8_INCOMPLETE;
        if (i == length || bytes[i] < low || bytes[i] > high) return i;
        value = value << 6 | (bytes[i] & 0x3F);
    }
    *code = value;
    return size;
}

size_t utf8_encode(int32_t code, char out[4]) {
    static const uint8_t lead_bits[] = {0, 0, 0xC0, 0xE0, 0xF0};
    size_t size = code < 0x80 ? 1 : code < 0x800 ? 2 : code < 0x10000 ? 3 : 4;
    for (size_t i = size - 1; i > 0; i--, code >>= 6) out[i] = (char)(0x80 | (code & 0x3F));
    out[0] = (char)(lead_bits[size] | code);
    return size;
}

bool utf8_is_valid(const char *text, size_t length) {
    int32_t code = 0;
    for (size_t at = 0; at < length && code >= 0;) at += utf8_decode(text + at, length - at, &code);
    return code >= 0;
}

void utf8_make_printable(char *text) {
    for (size_t at = 0, length = strlen(text); at < length;) {
        int32_t code;
        size_t size = utf8_decode(text + at, length - at, &code);
        if (code < 0x20 || (code >= 0x7F && code < 0xA0)) memset(text + at, '?', size);
        at += size;
    }
}
