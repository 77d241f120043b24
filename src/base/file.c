#include "base/file.h"

#include <dirent.h>
#include <errno.h>
#include <limits.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

bool file_exists(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && !S_ISDIR(info.st_mode);
}

bool folder_exists(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

static bool explain_broken_link(const char *path, ud_error *error) {
    char target[PATH_MAX];
    const ssize_t length = readlink(path, target, sizeof target);
    if (length < 0) return false;
    error_set(error, UD_ERR_IO, "%s is a link to %.*s, which does not exist; restore that or remove the link",
              path, (int)MIN(length, 300), target);
    return true;
}

enum path_kind path_examine(const char *path, ud_error *error) {
    struct stat info;
    if (stat(path, &info) == 0) return S_ISDIR(info.st_mode) ? PATH_FOLDER : PATH_FILE;
    if (errno == ENOENT) return explain_broken_link(path, error) ? PATH_UNKNOWN : PATH_ABSENT;
    if (errno == ENOTDIR || errno == ENAMETOOLONG) return PATH_ABSENT;
    error_set_errno(error, errno, "cannot open %.500s", path);
    return PATH_UNKNOWN;
}

bool path_find(const char *path, bool *found, ud_error *error) {
    const enum path_kind kind = path_examine(path, error);
    *found = kind != PATH_ABSENT;
    return kind != PATH_UNKNOWN;
}

bool file_fail_to_open(const char *path, ud_error *error) {
    const int code = errno;
    if (code != ENOENT || !explain_broken_link(path, error))
        error_set_errno(error, code, "cannot open %s", path);
    return false;
}

bool folder_visit(const char *path, bool (*visit)(void *context, const char *name, ud_error *error),
                  void *context, ud_error *error) {
    DIR *listing = opendir(path);
    if (!listing) return FAIL_ERRNO(error, errno, "cannot list %s", path);
    bool ok = true;
    for (const struct dirent *entry; ok && (errno = 0, entry = readdir(listing));)
        if (strcmp(entry->d_name, ".") != 0 && strcmp(entry->d_name, "..") != 0)
            ok = visit(context, entry->d_name, error);
    if (ok && errno) ok = FAIL_ERRNO(error, errno, "cannot list %s", path);
    closedir(listing);
    return ok;
}

char *path_join(const char *folder, const char *name) {
    size_t length = strlen(folder);
    return string_printf("%s%s%s", folder, length && folder[length - 1] == '/' ? "" : "/", name);
}

static bool fail_size(const char *name, size_t max_bytes, ud_error *error) {
    return FAIL(error, UD_ERR_INVALID, "%s is larger than the limit of %zu bytes", name, max_bytes);
}

bool stream_check_size(FILE *stream, const char *name, size_t max_bytes, ud_error *error) {
    struct stat info;
    if (fstat(fileno(stream), &info) != 0 || !S_ISREG(info.st_mode) || (uint64_t)info.st_size <= max_bytes)
        return true;
    return info.st_size - ftello(stream) <= (off_t)max_bytes || fail_size(name, max_bytes, error);
}

bool stream_read_bytes(FILE *stream, const char *name, size_t max_bytes, struct buffer *bytes,
                       ud_error *error) {
    if (!stream_check_size(stream, name, max_bytes, error)) return false;
    char chunk[16384];
    size_t length;
    do {
        length = fread(chunk, 1, sizeof chunk, stream);
        buffer_append(bytes, chunk, length);
    } while (length == sizeof chunk && bytes->length <= max_bytes && !bytes->failed);
    if (ferror(stream)) return FAIL_ERRNO(error, errno, "cannot read %s", name);
    if (bytes->failed) return FAIL_MEMORY(error, name);
    return bytes->length <= max_bytes || fail_size(name, max_bytes, error);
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
    if (!file) return file_fail_to_open(path, error);
    bool read = stream_read_text(file, path, max_bytes, text, error);
    fclose(file);
    return read;
}

bool path_make_parents(char *path, ud_error *error) {
    for (char *slash = path; *slash && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        const bool made = folder_exists(path) || mkdir(path, 0777) == 0 ||
                          (errno == EEXIST && folder_exists(path)) ||
                          FAIL_ERRNO(error, errno, "cannot make the folder %s", path);
        *slash = '/';
        if (!made) return false;
    }
    return true;
}
