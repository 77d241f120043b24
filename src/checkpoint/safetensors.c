#include "checkpoint/safetensors.h"

#include <inttypes.h>
#include <jansson.h>
#include <stdlib.h>

#include "base/json_text.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensors are used as they are stored");

enum { LENGTH_BYTES = 8, MAX_HEADER_BYTES = 100000000 /* the format's own limit */ };

#define DAMAGED "the file is damaged, so download it again"

static const struct stored_type stored_types[] = {
    {"BF16", 16, DTYPE_BF16},        {"F16", 16, DTYPE_F16},      {"F32", 32, DTYPE_F32},
    {"F64", 64, DTYPE_COUNT},        {"C64", 64, DTYPE_COUNT},    {"BOOL", 8, DTYPE_COUNT},
    {"I8", 8, DTYPE_COUNT},          {"I16", 16, DTYPE_COUNT},    {"I32", 32, DTYPE_COUNT},
    {"I64", 64, DTYPE_COUNT},        {"U8", 8, DTYPE_COUNT},      {"U16", 16, DTYPE_COUNT},
    {"U32", 32, DTYPE_COUNT},        {"U64", 64, DTYPE_COUNT},    {"F4", 4, DTYPE_COUNT},
    {"F6_E2M3", 6, DTYPE_COUNT},     {"F6_E3M2", 6, DTYPE_COUNT}, {"F8_E4M3", 8, DTYPE_COUNT},
    {"F8_E5M2", 8, DTYPE_COUNT},     {"F8_E8M0", 8, DTYPE_COUNT}, {"F8_E4M3FNUZ", 8, DTYPE_COUNT},
    {"F8_E5M2FNUZ", 8, DTYPE_COUNT},
};

/* What turns up under the name of a safetensors file. Read as a header length, each is far over the limit. */
static const struct impostor {
    const char *start, *explanation;
} impostors[] = {
    {"version https://git-lfs", "a Git LFS pointer, not the weights; run `git lfs pull` in its repository"},
    {"<!doctype", "a web page, not the weights; download the raw file, or give the model's hub id"},
    {"<html", "a web page, not the weights; download the raw file, or give the model's hub id"},
    {"GGUF", "a GGUF file; give it a name that ends in .gguf"},
    {"PK\3\4", "a PyTorch archive under another name; convert it to safetensors"},
};

static bool read_header_length(const struct weight_file *file, uint64_t *length, ud_error *error) {
    if (file->size < LENGTH_BYTES)
        return FAIL(error, UD_ERR_CORRUPT,
                    "%s is truncated: it has only %" PRIu64 " bytes; download it again", file->path,
                    file->size);
    char start[32] = {0};
    if (!weight_file_read(file, 0, MIN(sizeof start - 1, file->size), start, error)) return false;
    memcpy(length, start, LENGTH_BYTES);

    if (*length > MAX_HEADER_BYTES || *length == 0) {
        for (size_t i = 0; i < COUNT_OF(impostors); i++)
            if (strncasecmp(start, impostors[i].start, strlen(impostors[i].start)) == 0)
                return FAIL(error, UD_ERR_CORRUPT, "%s is %s", file->path, impostors[i].explanation);
        return FAIL(error, UD_ERR_CORRUPT,
                    "%s claims a header of %" PRIu64 " bytes, but the format allows 1 to %d; " DAMAGED,
                    file->path, *length, MAX_HEADER_BYTES);
    }
    if (*length > file->size - LENGTH_BYTES)
        return FAIL(error, UD_ERR_CORRUPT,
                    "%s is truncated: it has %" PRIu64 " bytes, but its header alone needs %" PRIu64
                    "; download it again",
                    file->path, file->size, LENGTH_BYTES + *length);
    return true;
}

struct header_reader {
    const struct weight_file *file;
    bool failed;
    ud_error *error;
};

static bool read_header(void *context, size_t offset, size_t count, char *out) {
    struct header_reader *reader = context;
    reader->failed |= !weight_file_read(reader->file, LENGTH_BYTES + offset, count, out, reader->error);
    return !reader->failed;
}

/* The text is parsed as it is read, so memory follows what is there, not the length that is claimed. */
static json_t *parse_header(const struct weight_file *file, uint64_t length, ud_error *error) {
    struct header_reader reader = {.file = file, .error = error};
    json_error_t problem;
    json_t *header =
        json_parse_pieces(read_header, &reader, length, JSON_REJECT_DUPLICATES | JSON_ALLOW_NUL, &problem);
    if (!reader.failed && json_is_object(header)) return header;

    if (!reader.failed && (header || !json_blame_size(&problem, file->path, error)))
        error_set(error, UD_ERR_CORRUPT, "the header of %s is not a valid JSON object (%s); " DAMAGED,
                  file->path, header ? "it is an array" : problem.text);
    json_decref(header);
    return NULL;
}

static bool read_count(const json_t *value, uint64_t *count) {
    *count = (uint64_t)json_integer_value(value);
    return json_is_integer(value) && json_integer_value(value) >= 0;
}

static bool read_type(const json_t *dtype, struct stored_tensor *stored, ud_error *error) {
    const char *name = json_string_value(dtype);
    if (!name) return FAIL(error, UD_ERR_CORRUPT, "its dtype must be a string; " DAMAGED);
    for (size_t i = 0; i < COUNT_OF(stored_types); i++)
        if (strcmp(name, stored_types[i].name) == 0) {
            stored->type = &stored_types[i];
            return true;
        }
    return FAIL(error, UD_ERR_UNSUPPORTED, "its dtype %.40s is unknown; use a release in BF16, F16 or F32",
                name);
}

static bool read_shape(const json_t *shape, struct stored_tensor *stored, ud_error *error) {
    if (!json_is_array(shape)) return FAIL(error, UD_ERR_CORRUPT, "its shape must be an array; " DAMAGED);
    uint64_t bits = stored->type->bits, length;
    stored->rank = json_array_size(shape);
    for (size_t i = 0; i < stored->rank; i++) {
        if (!read_count(json_array_get(shape, i), &length))
            return FAIL(error, UD_ERR_CORRUPT, "its shape must hold integers of 0 or more; " DAMAGED);
        if (__builtin_mul_overflow(bits, length, &bits))
            return FAIL(error, UD_ERR_CORRUPT, "its shape is too large for any file; " DAMAGED);
        if (i < KEPT_DIMENSIONS) stored->shape[i] = length;
    }
    if (bits % 8) return FAIL(error, UD_ERR_CORRUPT, "its shape does not fill whole bytes; " DAMAGED);
    stored->size = bits / 8;
    return true;
}

static bool read_offsets(const json_t *offsets, uint64_t data_start, struct stored_tensor *stored,
                         ud_error *error) {
    uint64_t begin, end;
    if (json_array_size(offsets) != 2 || !read_count(json_array_get(offsets, 0), &begin) ||
        !read_count(json_array_get(offsets, 1), &end) || end < begin)
        return FAIL(error, UD_ERR_CORRUPT, "its data_offsets must be two ascending integers; " DAMAGED);
    if (end - begin != stored->size)
        return FAIL(error, UD_ERR_CORRUPT,
                    "its data_offsets span %" PRIu64 " bytes, but its shape and dtype need %" PRIu64
                    "; " DAMAGED,
                    end - begin, stored->size);
    stored->offset = data_start + begin; /* no overflow: JSON integers are below 2^63 */
    return true;
}

static bool add_tensors(const struct weight_file *file, json_t *header, uint64_t data_start,
                        struct catalog *catalog, ud_error *error) {
    const char *name;
    json_t *entry;
    json_object_foreach(header, name, entry) {
        if (strcmp(name, "__metadata__") == 0) continue;
        struct stored_tensor *stored = catalog_add(catalog, name, error);
        if (!stored) return false;
        stored->file = file;
        if (!read_type(json_object_get(entry, "dtype"), stored, error) ||
            !read_shape(json_object_get(entry, "shape"), stored, error) ||
            !read_offsets(json_object_get(entry, "data_offsets"), data_start, stored, error))
            return FAIL_IN(error, "tensor %.200s in %s", name, file->path);
    }
    return true;
}

static int compare_places(const void *left, const void *right) {
    const struct stored_tensor *a = left, *b = right;
    if (a->offset != b->offset) return a->offset < b->offset ? -1 : 1;
    return (a->size > b->size) - (a->size < b->size);
}

/* The tensors from `first` on must tile the file from `data_start` to its end. */
static bool check_tiling(const struct weight_file *file, uint64_t data_start, struct catalog *catalog,
                         size_t first, ud_error *error) {
    struct stored_tensor *tensors = catalog->tensors;
    if (catalog->count > first)
        qsort(tensors + first, catalog->count - first, sizeof *tensors, compare_places);
    uint64_t end = data_start;
    for (size_t i = first; i < catalog->count; i++) {
        if (tensors[i].offset != end)
            return FAIL(error, UD_ERR_CORRUPT, "tensor %.200s in %s %s; " DAMAGED, tensors[i].tensor.name,
                        file->path,
                        tensors[i].offset < end ? "overlaps another" : "follows a gap in the data");
        end += tensors[i].size;
    }
    if (end == file->size) return true;
    return FAIL(error, UD_ERR_CORRUPT,
                "%s is %s: it has %" PRIu64 " bytes, but its header describes %" PRIu64 "; download it again",
                file->path, end > file->size ? "truncated" : "too long", file->size, end);
}

bool safetensors_read_header(const struct weight_file *file, struct catalog *catalog, ud_error *error) {
    uint64_t length;
    if (!read_header_length(file, &length, error)) return false;
    json_t *header = parse_header(file, length, error);
    if (!header) return false;
    size_t first = catalog->count;
    bool ok = add_tensors(file, header, LENGTH_BYTES + length, catalog, error);
    json_decref(header);
    return ok && check_tiling(file, LENGTH_BYTES + length, catalog, first, error);
}
