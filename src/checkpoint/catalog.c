#include "checkpoint/catalog.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"

static bool open_regular(struct weight_file *file, ud_error *error) {
    /* Without O_NONBLOCK, opening a named pipe would wait for ever. */
    file->descriptor = open(file->path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (file->descriptor < 0 && errno == ENOENT)
        return FAIL(error, UD_ERR_NOT_FOUND, "%s is missing, or a link to nothing; download the model again",
                    file->path);
    struct stat info;
    if (file->descriptor < 0 || fstat(file->descriptor, &info) != 0)
        return FAIL_ERRNO(error, errno, "cannot open %s", file->path);
    if (!S_ISREG(info.st_mode))
        return FAIL(error, UD_ERR_INVALID, "%s is not a regular file; put the weights in its place",
                    file->path);
    file->size = (uint64_t)info.st_size;
    return true;
}

const struct weight_file *catalog_open_file(struct catalog *catalog, const char *folder, const char *name,
                                            ud_error *error) {
    struct weight_file *file = malloc(sizeof *file);
    if (file) {
        *file =
            (struct weight_file){.next = catalog->files, .path = path_join(folder, name), .descriptor = -1};
        catalog->files = file;
    }
    bool ok = file && file->path ? open_regular(file, error) : FAIL_MEMORY(error, name);
    return ok ? file : NULL;
}

struct stored_tensor *catalog_add(struct catalog *catalog, const char *name, ud_error *error) {
    char *copy = ARRAY_RESERVE(catalog->tensors, catalog->capacity, catalog->count + 1) ? strdup(name) : NULL;
    if (!copy) {
        error_set(error, UD_ERR_MEMORY, "out of memory for the list of tensors");
        return NULL;
    }
    catalog->tensors[catalog->count] = (struct stored_tensor){.tensor.name = copy};
    return &catalog->tensors[catalog->count++];
}

static int compare_names(const void *left, const void *right) {
    return strcmp(((const struct tensor *)left)->name, ((const struct tensor *)right)->name);
}

bool catalog_seal(struct catalog *catalog, ud_error *error) {
    struct stored_tensor *tensors = catalog->tensors;
    if (catalog->count) qsort(tensors, catalog->count, sizeof *tensors, compare_names);
    for (size_t i = 1; i < catalog->count; i++)
        if (compare_names(&tensors[i - 1], &tensors[i]) == 0)
            return FAIL(error, UD_ERR_CORRUPT,
                        "tensor %s is in both %s and %s; keep the files of only one checkpoint in the folder",
                        tensors[i].tensor.name, tensors[i - 1].file->path, tensors[i].file->path);
    return true;
}

struct stored_tensor *catalog_find(const struct catalog *catalog, const char *name) {
    if (catalog->count == 0) return NULL;
    struct tensor key = {.name = name};
    return bsearch(&key, catalog->tensors, catalog->count, sizeof *catalog->tensors, compare_names);
}

void catalog_free(struct catalog *catalog) {
    for (size_t i = 0; i < catalog->count; i++) free((char *)catalog->tensors[i].tensor.name);
    free(catalog->tensors);
    for (struct weight_file *file = catalog->files, *next; file; file = next) {
        next = file->next;
        if (file->descriptor >= 0) close(file->descriptor);
        free(file->path);
        free(file);
    }
    *catalog = (struct catalog){0};
}

static void append_shape(struct buffer *text, size_t rank, const uint64_t *shape) {
    buffer_append_byte(text, '[');
    for (size_t i = 0; i < MIN(rank, (size_t)KEPT_DIMENSIONS); i++)
        buffer_printf(text, "%s%" PRIu64, i ? ", " : "", shape[i]);
    buffer_append_string(text, rank > KEPT_DIMENSIONS ? ", ...]" : "]");
}

void catalog_reject_shape(const struct stored_tensor *stored, size_t rank, const uint64_t *shape,
                          ud_error *error) {
    struct buffer shapes = {0};
    append_shape(&shapes, stored->rank, stored->shape);
    buffer_append_string(&shapes, ", but the config calls for ");
    append_shape(&shapes, rank, shape);
    error_set(error, UD_ERR_INVALID, "tensor %s in %s has shape %s; " USE_MATCHING_FILES, stored->tensor.name,
              stored->file->path, buffer_string(&shapes));
    buffer_free(&shapes);
}

bool weight_file_read(const struct weight_file *file, uint64_t offset, size_t size, void *out,
                      ud_error *error) {
    for (size_t done = 0; done < size;) {
        ssize_t count = pread(file->descriptor, (char *)out + done, size - done, (off_t)(offset + done));
        if (count < 0 && errno == EINTR) continue;
        if (count < 0) return FAIL_ERRNO(error, errno, "cannot read %s", file->path);
        if (count == 0)
            return FAIL(error, UD_ERR_CORRUPT,
                        "%s was truncated while it was being read; start again when nothing is writing to it",
                        file->path);
        done += (size_t)count;
    }
    return true;
}
