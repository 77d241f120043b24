#include "base/file.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>

bool file_exists(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && !S_ISDIR(info.st_mode);
}

bool folder_exists(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

char *path_join(const char *folder, const char *name) {
    size_t length = strlen(folder);
    return string_printf("%s%s%s", folder, length && folder[length - 1] == '/' ? "" : "/", name);
}

static bool read_all(const char *path, size_t max_bytes, struct buffer *text, ud_error *error) {
    FILE *file = fopen(path, "rbe");
    if (!file) return FAIL_ERRNO(error, errno, "cannot open %s", path);
    char chunk[16384];
    size_t length;
    do {
        length = fread(chunk, 1, sizeof chunk, file);
        buffer_append(text, chunk, length);
    } while (length == sizeof chunk && text->length <= max_bytes && !text->failed);
    int code = ferror(file) ? errno : 0;
    fclose(file);

    if (code) return FAIL_ERRNO(error, code, "cannot read %s", path);
    if (text->failed) return FAIL_MEMORY(error, path);
    if (text->length > max_bytes)
        return FAIL(error, UD_ERR_INVALID, "%s is larger than the limit of %zu bytes", path, max_bytes);
    if (strncmp(text->data, "\xFF\xFE", 2) == 0 || strncmp(text->data, "\xFE\xFF", 2) == 0)
        return FAIL(error, UD_ERR_INVALID, "%s is encoded as UTF-16; save it as UTF-8", path);
    return true;
}

bool file_read_text(const char *path, size_t max_bytes, struct buffer *text, ud_error *error) {
    if (!read_all(path, max_bytes, text, error)) {
        buffer_free(text);
        return false;
    }
    char *data = text->data;
    size_t kept = 0;
    for (size_t at = strncmp(data, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0; at < text->length; at++)
        if (data[at] != '\r' || data[at + 1] != '\n') data[kept++] = data[at];
    buffer_truncate(text, kept);
    return true;
}
