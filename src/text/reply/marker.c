#include "text/reply/marker.h"

#include <string.h>

#define SPACES " \n" MARK_GAP

bool marker_is_name_byte(char byte) {
    return (uint8_t)byte > ' ' && !strchr("\"\\<>[]{}", byte);
}

ud_text marker_head(const char *marker) {
    return (ud_text){marker, strcspn(marker, SPACES MARK_NAME MARK_ANY)};
}

/* Where a placeholder that starts at `at` ends, or the end of the text if that does not show yet. */
static size_t skip_placeholder(const char *placeholder, ud_text text, size_t at) {
    if (*placeholder == *MARK_NAME) {
        while (at < text.length && marker_is_name_byte(text.data[at])) at++;
        return at;
    }
    const ud_text next = marker_head(placeholder + 1);
    while (at < text.length && text.data[at] != '\n' &&
           memcmp(text.data + at, next.data, MIN(next.length, text.length - at)) != 0)
        at++;
    return at;
}

enum marker_verdict marker_match(const char *marker, ud_text text, struct marker_match *match) {
    const enum marker_verdict at_end = text.length < MAX_MARKER_BYTES ? MARKER_MAYBE : MARKER_NO;
    text.length = MIN(text.length, (size_t)MAX_MARKER_BYTES);
    *match = (struct marker_match){0};
    size_t at = 0;
    for (; *marker; marker++) {
        if (marker_is_space(*marker) || *marker == *MARK_GAP) {
            if (!marker[strspn(marker, SPACES)]) break;
            while (at < text.length && marker_is_space(text.data[at])) at++;
        } else if (*marker == *MARK_NAME || *marker == *MARK_ANY) {
            const size_t end = skip_placeholder(marker, text, at);
            if (!match->capture.data) match->capture = (ud_text){text.data + at, end - at};
            at = end;
        } else if (at == text.length) {
            return at_end;
        } else if (text.data[at++] != *marker) {
            return MARKER_NO;
        }
    }
    match->length = at;
    return MARKER_YES;
}

void marker_write(const char *marker, ud_text name, struct buffer *out) {
    for (; *marker; marker++) {
        if (*marker == *MARK_NAME)
            buffer_append(out, name.data, name.length);
        else if (*marker != *MARK_ANY && *marker != *MARK_GAP)
            buffer_append_byte(out, *marker);
    }
}
