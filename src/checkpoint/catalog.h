/* What a file format's reader hands to checkpoint.c: open files, and where each tensor lies in them. */
#pragma once

#include "checkpoint/checkpoint.h"

#define USE_MATCHING_FILES "check that config.json and the weights are of the same model"

struct weight_file {
    struct weight_file *next;
    char *path;
    int descriptor;
    uint64_t size;
};

enum { KEPT_DIMENSIONS = 6 };

struct stored_type {
    const char *name;
    unsigned bits;
    enum dtype dtype; /* DTYPE_COUNT if it cannot be loaded */
};

struct stored_tensor {
    struct tensor tensor; /* first, so that `read` can find the rest; a reader sets only the name */
    const struct weight_file *file;
    const struct stored_type *type;
    uint64_t offset, size; /* in bytes, within the file */
    size_t rank;
    uint64_t shape[KEPT_DIMENSIONS]; /* the leading ones, if the rank is higher */
    bool used;
};

/* {0} is an empty one. It owns the files and the tensors' names. */
struct catalog {
    struct weight_file *files;
    struct stored_tensor *tensors;
    size_t count, capacity;
};

const struct weight_file *catalog_open_file(struct catalog *catalog, const char *folder, const char *name,
                                            ud_error *error);

/* A zeroed entry with a copy of the name, valid until the next call. */
struct stored_tensor *catalog_add(struct catalog *catalog, const char *name, ud_error *error);

/* Sorts the tensors by name, for catalog_find, and refuses a name that occurs twice. */
bool catalog_seal(struct catalog *catalog, ud_error *error);

struct stored_tensor *catalog_find(const struct catalog *catalog, const char *name);

void catalog_free(struct catalog *catalog);

/* Sets the error for a tensor that should have had this shape. */
void catalog_reject_shape(const struct stored_tensor *stored, size_t rank, const uint64_t *shape,
                          ud_error *error);
#define FAIL_SHAPE(...) (catalog_reject_shape(__VA_ARGS__), false)

/* Reads exactly `size` bytes. Files are read, not mapped, so that packed weights are the only copy in the
 * process, and a file that shrinks is an error instead of a signal. */
bool weight_file_read(const struct weight_file *file, uint64_t offset, size_t size, void *out,
                      ud_error *error);
