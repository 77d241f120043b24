#include "base/file.h"

#include <errno.h>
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

bool stream_read_bytes(FILE *stream, const char *name, size_t max_bytes, struct buffer *bytes,
                       ud_error *error) {
    char chunk[16384];
    size_t length;
    do {
        length = fread(chunk, 1, sizeof chunk, stream);
        buffer_append(bytes, chunk, length);
    } while (length == sizeof chunk && bytes->length <= max_bytes && !bytes->failed);
    if (ferror(stream)) return FAIL_ERRNO(error, errno, "cannot read %s", name);
    if (bytes->failed) return FAIL_MEMORY(error, name);
    return bytes->length <= max_bytes ||
           FAIL(error, UD_ERR_INVALID, "%s is larger than the limit of %zu bytes", name, max_bytes);
}

static bool read_all(FILE *file, const char *path, size_t max_bytes, struct buffer *text, ud_error *error) {
    if (!stream_read_bytes(file, path, max_bytes, text, error)) return false;
    if (strncmp(text->data, "\xFF\xFE", 2) == 0 || strncmp(text->data, "\xFE\xFF", 2) == 0)
        return FAIL(error, UD_ERR_INVALID, "%s is encoded as UTF-16; save it as UTF-8", path);
    return true;
}

bool stream_read_text(FILE *stream, const char *name, size_t max_bytes, struct buffer *text,
                      ud_error *error) {
    if (!read_all(stream, name, max_bytes, text, error)) {
        buffer_free(text);
        return false;
    }
    char *data = text->data;
    size_t kept = 0;
    for (size_t at = strncmp(data, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0; at < text->length; at++)
        if (data[at] != '\r' || data[at + 1] != '\n') data[kept++] = data[at] == '\r' ? '\n' : data[at];
    buffer_truncate(text, kept);
    return true;
}

bool file_read_text(const char *path, size_t max_bytes, struct buffer *text, ud_error *error) {
    FILE *file = fopen(path, "rbe");
    if (!file) return FAIL_ERRNO(error, errno, "cannot open %s", path);
    bool read = stream_read_text(file, path, max_bytes, text, error);
    fclose(file);
    return read;
}

bool path_make_parents(char *path, ud_error *error) {
    for (char *slash = path; *slash && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        const bool made = folder_exists(path) || mkdir(path, 0777) == 0 ||
                          FAIL_ERRNO(error, errno, "cannot make the folder %s", path);
        *slash = '/';
        if (!made) return false;
    }
    return true;
}
