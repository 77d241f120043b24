/* Opens a GGUF file, or a set of splits, as one model. */
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/file.h"
#include "checkpoint/gguf/file_names.h"
#include "checkpoint/gguf/internal.h"

static int compare_names(const void *left, const void *right) {
    return strcmp(left, right); /* a tensor starts with its name */
}

struct gguf_tensor *gguf_find(const struct gguf *gguf, const char *format, ...) {
    char name[GGUF_MAX_NAME + 1];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(name, sizeof name, format, arguments);
    va_end(arguments);
    const struct gguf_tensors *tensors = &gguf->tensors;
    return tensors->count
               ? bsearch(name, tensors->items, tensors->count, sizeof *tensors->items, compare_names)
               : NULL;
}

static json_int_t integer_of(const struct gguf_header *header, const char *key) {
    return json_integer_value(json_object_get(header->metadata, key));
}

static const struct weight_file *open_file(struct gguf *gguf, char *path, ud_error *error) {
    char *slash = strrchr(path, '/');
    if (!slash) return catalog_open_file(&gguf->files, ".", path, error);
    *slash = '\0';
    const struct weight_file *file =
        catalog_open_file(&gguf->files, slash == path ? "/" : path, slash + 1, error);
    *slash = '/';
    return file;
}

static bool check_split(const struct gguf_header *header, const char *path, int number, int count,
                        ud_error *error) {
    const long long stated_number = integer_of(header, "split.no"),
                    stated_count = MAX(integer_of(header, "split.count"), 1);
    return (stated_number == number - 1 && stated_count == count) ||
           FAIL(
               error, UD_ERR_INVALID,
               "%s is split %llu of %lld, but is not named so; name the splits NAME-00001-of-%05lld.gguf and "
               "so on",
               path, (unsigned long long)stated_number + 1, stated_count, stated_count);
}

/* `path` is overwritten with the name of each split in turn. Only the first has the metadata. */
static bool read_splits(struct gguf *gguf, char *path, ud_error *error) {
    const int count = gguf_split_count(path);
    bool ok = true;
    for (int number = 1; ok && number <= count; number++) {
        if (count > 1) gguf_name_split(path, number);
        const struct weight_file *file = open_file(gguf, path, error);
        if (!file) return count > 1 && FAIL_IN(error, "split %d of %d", number, count);
        if (number == 1) gguf->path = file->path;
        struct gguf_header later = {0}, *header = number == 1 ? &gguf->header : &later;
        ok = gguf_header_read(header, file, &gguf->tensors, error) &&
             check_split(header, path, number, count, error);
        gguf_header_free(&later);
    }
    const long long stated = integer_of(&gguf->header, "split.tensors.count");
    if (ok && count > 1 && stated && stated != (long long)gguf->tensors.count)
        return FAIL(error, UD_ERR_CORRUPT,
                    "%s says that its splits hold %lld tensors, but they hold %zu; download them all again",
                    gguf->path, stated, gguf->tensors.count);
    return ok;
}

static bool sort_tensors(struct gguf *gguf, ud_error *error) {
    struct gguf_tensor *tensors = gguf->tensors.items;
    if (tensors) qsort(tensors, gguf->tensors.count, sizeof *tensors, compare_names);
    for (size_t i = 1; tensors && i < gguf->tensors.count; i++)
        if (strcmp(tensors[i - 1].name, tensors[i].name) == 0)
            return FAIL(error, UD_ERR_CORRUPT,
                        "%s: tensor %s occurs twice; download or convert the model again",
                        tensors[i].file->path, tensors[i].name);
    return true;
}

/* The other splits lie beside a link, as in the hub's cache, or else beside the file that it leads to. */
static char *path_among_splits(const char *path) {
    char *given = strdup(path), *real = realpath(path, NULL);
    const int count = gguf_split_count(path);
    bool beside = given && count > 1;
    for (int number = 1; beside && number <= count; number++) {
        gguf_name_split(given, number);
        beside = file_exists(given);
    }
    const bool follows = !beside && real && gguf_split_count(real) > 1;
    free(follows ? given : real);
    return follows ? real : given;
}

struct gguf *gguf_open(const char *path, ud_error *error) {
    struct gguf *gguf = calloc(1, sizeof *gguf);
    char *name = path_among_splits(path);
    const bool ok =
        gguf && name ? read_splits(gguf, name, error) && sort_tensors(gguf, error) : FAIL_MEMORY(error, path);
    free(name);
    if (ok) return gguf;
    gguf_close(gguf);
    return NULL;
}

void gguf_close(struct gguf *gguf) {
    if (!gguf) return;
    gguf_header_free(&gguf->header);
    free(gguf->tensors.items);
    catalog_free(&gguf->files);
    free(gguf);
}
