#include "server/source.h"

#include <event2/http.h>
#include <fcntl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "server/spare.h"

bool source_begins_with(ud_text source, const char *start) {
    return source.length >= strlen(start) && strncasecmp(source.data, start, strlen(start)) == 0;
}

/* ---- In the request ---- */

#define BASE64 "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/"
#define BLANKS " \t\r\n"

bool source_read_base64(ud_text text, struct buffer *file, ud_error *error) {
    int8_t digits[UINT8_MAX + 1];
    memset(digits, -1, sizeof digits);
    for (int8_t i = 0; BASE64[i]; i++) digits[(uint8_t)BASE64[i]] = i;
    digits['-'] = digits['+'];
    digits['_'] = digits['/'];

    if (!buffer_reserve(file, text.length / 4 * 3 + 3)) return FAIL_MEMORY(error, "an image");
    uint32_t bits = 0;
    for (size_t at = 0, held = 0; at < text.length; at++) {
        const int8_t digit = digits[(uint8_t)text.data[at]];
        if (digit < 0 && (!text.data[at] || !strchr(BLANKS "=", text.data[at])))
            return FAIL(error, UD_ERR_INVALID, "the base64 has a stray character at position %zu", at);
        if (digit < 0) continue;
        bits = bits << 6 | (uint8_t)digit;
        if ((held += 6) >= 8) file->data[file->length++] = (char)(bits >> (held -= 8));
    }
    file->data[file->length] = '\0';
    return true;
}

bool source_payload(ud_text uri, ud_text *payload, ud_error *error) {
    static const char mark[] = ";base64,";
    const char *comma = memchr(uri.data, ',', uri.length);
    const size_t start = comma ? (size_t)(comma - uri.data) + 1 : 0;
    if (start < strlen(mark) || strncasecmp(uri.data + start - strlen(mark), mark, strlen(mark)) != 0)
        return FAIL(error, UD_ERR_INVALID, "a data URI must begin like data:image/png;base64,");
    *payload = (ud_text){uri.data + start, uri.length - start};
    return true;
}

/* A JPEG's first bytes come out as "/9j/", and no other image's begin with a slash. */
static bool is_bare_base64(ud_text source) {
    return (source.data[0] != '/' || strncmp(source.data, "/9j/", 4) == 0) &&
           strspn(source.data, BASE64 BLANKS "-_=") == source.length;
}

/* ---- On the server's disks ---- */

bool sources_check(const struct settings *settings, ud_error *error) {
    for (size_t i = 0; i < json_array_size(settings->media.folders); i++) {
        const char *folder = json_string_value(json_array_get(settings->media.folders, i));
        if (!folder_exists(folder))
            return FAIL(error, UD_ERR_INVALID, "--allowed-local-media-path %s is not a folder", folder);
    }
    return true;
}

static bool is_in_folders(const char *real_path, const json_t *folders) {
    for (size_t i = 0; i < json_array_size(folders); i++) {
        char folder[PATH_MAX];
        if (!realpath(json_string_value(json_array_get(folders, i)), folder)) continue;
        const size_t length = folder[1] ? strlen(folder) : 0;
        if (strncmp(real_path, folder, length) == 0 && real_path[length] == '/') return true;
    }
    return false;
}

/* The path is followed once, to a handle that opens nothing. What is judged is where that handle is, so a
 * link that changes meanwhile gains nothing. */
static FILE *open_allowed(const char *path, const json_t *folders) {
    const int handle = open(path, O_PATH | O_CLOEXEC);
    if (handle < 0) return NULL;
    char link[32], real_path[PATH_MAX];
    snprintf(link, sizeof link, "/proc/self/fd/%d", handle);
    const ssize_t length = readlink(link, real_path, sizeof real_path - 1);
    real_path[MAX(length, 0)] = '\0';
    struct stat info;
    const bool allowed =
        is_in_folders(real_path, folders) && fstat(handle, &info) == 0 && S_ISREG(info.st_mode);
    FILE *stream = allowed ? fopen(link, "rbe") : NULL;
    close(handle);
    return stream;
}

/* One message serves whatever is not allowed, so that a client cannot learn which files exist. */
static bool read_local(const struct download *limits, const char *path, size_t length, struct buffer *file,
                       ud_error *error) {
    const json_t *folders = limits->settings->media.folders;
    FILE *stream = folders && strlen(path) == length ? open_allowed(path, folders) : NULL;
    if (!stream)
        return FAIL(
            error, UD_ERR_INVALID,
            "'%.200s' is not a file in the server's --allowed-local-media-path; send the image as a data "
            "URI",
            path);
    const bool read = stream_read_bytes(stream, "the file", limits->max_bytes, file, error);
    fclose(stream);
    return read || FAIL_IN(error, "%.200s", path);
}

static bool read_file_uri(const struct download *limits, ud_text uri, struct buffer *file, ud_error *error) {
    const char *escaped = uri.data + strlen(source_begins_with(uri, "file://localhost/") ? "file://localhost"
                                            : source_begins_with(uri, "file://")         ? "file://"
                                                                                         : "file:");
    size_t length;
    char *path = evhttp_uridecode(escaped, false, &length);
    const bool read = path ? read_local(limits, path, length, file, error) : FAIL_MEMORY(error, "a path");
    spare_free(path);
    return read;
}

bool source_read(struct download *download, ud_text source, struct buffer *file, ud_error *error) {
    ud_text payload;
    if (strlen(source.data) != source.length) return FAIL(error, UD_ERR_INVALID, "it must have no NUL");
    if (source_begins_with(source, "data:"))
        return source_payload(source, &payload, error) && source_read_base64(payload, file, error);
    if (is_bare_base64(source)) return source_read_base64(source, file, error);
    if (source_begins_with(source, "file:/")) return read_file_uri(download, source, file, error);
    if (source.data[0] != '/' && strstr(source.data, "://"))
        return download_file(download, source.data, file, error);
    return read_local(download, source.data, source.length, file, error);
}
