#include "base/credentials.h"

#include <stdbool.h>
#include <string.h>

void credentials_hide(char *message) {
    for (char *sign = message; (sign = strchr(sign, '@')); sign++) {
        char *start = sign;
        while (start > message && !strchr(" /'\"", start[-1])) start--;
        const size_t length = (size_t)(sign - start);
        const bool after_scheme = start - message >= 3 && strncmp(start - 3, "://", 3) == 0;
        /* A proxy may be given without a scheme. */
        const bool bare = (start == message || start[-1] != '/') && memchr(start, ':', length);
        if (length == 0 || !(after_scheme || bare)) continue;
        *start = '*';
        sign = memmove(start + 1, sign, strlen(sign) + 1);
    }
}
