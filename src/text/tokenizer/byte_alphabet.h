/* Byte-level tokenizers spell each byte as a printable character: itself if Latin-1 prints it, and otherwise
 * the next one from U+0100 on. */
#pragma once

#include <stdint.h>

enum { BYTE_ALPHABET_END = 0x144 };

static inline int32_t byte_to_character(uint8_t byte) {
    if (byte <= ' ') return 0x100 + byte;
    if (byte >= 0x7F && byte <= 0xA0) return 0x121 + (byte - 0x7F);
    return byte == 0xAD ? 0x143 : byte;
}

/* -1 for a character outside the alphabet. */
static inline int byte_from_character(int32_t code) {
    if (code < 0x100) return byte_to_character((uint8_t)code) == code ? code : -1;
    if (code < 0x121) return code - 0x100;
    if (code < 0x143) return 0x7F + (code - 0x121);
    return code == 0x143 ? 0xAD : -1;
}
