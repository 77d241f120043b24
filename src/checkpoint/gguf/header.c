#include "checkpoint/gguf/header.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>

#include "base/utf8.h"

#define DOWNLOAD_AGAIN "the file is cut short or damaged; download it again"

enum {
    MAX_HEADER_BYTES = 256 << 20,
    MAX_KEYS = 1 << 16,
    MAX_KEY_BYTES = 1 << 16,
    MAX_TENSORS = 1 << 20,
    MAX_KEPT_ITEMS = 1 << 16, /* in all of a file's lists that become JSON */
    MAX_DEPTH = 8,
    READ_AHEAD = 256 << 10,
};

enum value_type { U8, I8, U16, I16, U32, I32, F32, BOOL, STRING, ARRAY, U64, I64, F64, VALUE_TYPE_COUNT };

/* Of a string or a list, the least. */
static const size_t value_bytes[VALUE_TYPE_COUNT] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 12, 8, 8, 8};

static const struct {
    const char *key, *items;
    enum value_type type;
} long_lists[LIST_COUNT] = {
    [LIST_TOKENS] = {"tokenizer.ggml.tokens", "strings", STRING},
    [LIST_MERGES] = {"tokenizer.ggml.merges", "strings", STRING},
    [LIST_TOKEN_TYPES] = {"tokenizer.ggml.token_type", "32-bit integers", I32},
    [LIST_SCORES] = {"tokenizer.ggml.scores", "32-bit floats", F32},
};

struct reader {
    struct gguf_header *header;
    const struct weight_file *file;
    size_t at, kept_items;
    ud_error *error;
};

/* ---- Bytes ---- */

/* Whether the rest of the header could hold so many things. */
static bool check_room(const struct reader *reader, uint64_t count, size_t bytes_each) {
    if (count > (reader->file->size - reader->at) / bytes_each)
        return FAIL(reader->error, UD_ERR_CORRUPT,
                    "a length of %" PRIu64 " at byte %zu leads past the end, at %" PRIu64 "; " DOWNLOAD_AGAIN,
                    count, reader->at, reader->file->size);
    return count <= (MAX_HEADER_BYTES - reader->at) / bytes_each ||
           FAIL(reader->error, UD_ERR_UNSUPPORTED,
                "a length of %" PRIu64 " at byte %zu leads past the limit for a header, %d bytes", count,
                reader->at, MAX_HEADER_BYTES);
}

static bool read_more(struct reader *reader, uint64_t count) {
    struct buffer *bytes = &reader->header->bytes;
    if (!check_room(reader, count, 1)) return false;
    const uint64_t limit = MIN(reader->file->size, (uint64_t)MAX_HEADER_BYTES);
    const size_t more = MIN(reader->at + count + READ_AHEAD, limit) - bytes->length;
    if (!buffer_reserve(bytes, more)) return FAIL_MEMORY(reader->error, "the header");
    if (!weight_file_read(reader->file, bytes->length, more, bytes->data + bytes->length, reader->error))
        return false;
    bytes->length += more;
    bytes->data[bytes->length] = '\0';
    return true;
}

/* The next bytes, which stay where they are until the next call, or NULL. */
static const char *take(struct reader *reader, uint64_t count) {
    const struct buffer *bytes = &reader->header->bytes;
    if (count > bytes->length - reader->at && !read_more(reader, count)) return NULL;
    reader->at += count;
    return bytes->data + reader->at - count;
}

ALWAYS_INLINE bool read_unsigned(struct reader *reader, size_t size, uint64_t *value) {
    const char *bytes = take(reader, size);
    *value = 0;
    if (bytes) memcpy(value, bytes, size);
    return bytes != NULL;
}

static bool read_string(struct reader *reader, ud_text *text) {
    uint64_t length;
    if (!read_unsigned(reader, 8, &length)) return false;
    *text = (ud_text){take(reader, length), length};
    return text->data != NULL;
}

static bool read_name(struct reader *reader, size_t max_bytes, ud_text *name) {
    const size_t start = reader->at;
    uint64_t length;
    if (!read_unsigned(reader, 8, &length) || !check_room(reader, length, 1)) return false;
    *name = (ud_text){NULL, length};
    if (length <= max_bytes && !(name->data = take(reader, length))) return false;
    return (name->data && !memchr(name->data, 0, length) && utf8_is_valid(name->data, length)) ||
           FAIL(reader->error, UD_ERR_CORRUPT,
                "the name at byte %zu is not text of up to %zu bytes; " DOWNLOAD_AGAIN, start, max_bytes);
}

/* ---- Metadata ---- */

static bool read_type(struct reader *reader, enum value_type *type) {
    uint64_t number;
    if (!read_unsigned(reader, 4, &number)) return false;
    if (number >= VALUE_TYPE_COUNT)
        return FAIL(reader->error, UD_ERR_CORRUPT, "%" PRIu64 " is not a type of value; " DOWNLOAD_AGAIN,
                    number);
    *type = (enum value_type)number;
    return true;
}

static bool read_list_head(struct reader *reader, enum value_type *type, uint64_t *count) {
    return read_type(reader, type) && read_unsigned(reader, 8, count) &&
           check_room(reader, *count, value_bytes[*type]);
}

static bool skip_items(struct reader *reader, enum value_type type, uint64_t count, int depth) {
    if (type != STRING && type != ARRAY) return take(reader, count * value_bytes[type]) != NULL;
    if (depth == MAX_DEPTH)
        return FAIL(reader->error, UD_ERR_UNSUPPORTED, "lists are nested over %d deep", MAX_DEPTH);
    for (uint64_t i = 0; i < count; i++) {
        ud_text text;
        enum value_type inner_type;
        uint64_t inner_count;
        if (type == STRING ? !read_string(reader, &text)
                           : !read_list_head(reader, &inner_type, &inner_count) ||
                                 !skip_items(reader, inner_type, inner_count, depth + 1))
            return false;
    }
    return true;
}

static json_t *real_value(double value) {
    return isfinite(value) ? json_real(value) : json_string(isnan(value) ? "NaN" : "infinite");
}

/* The shortest decimal that rounds to the float, which is nearly always what config.json had. */
static double widen(float value) {
    char text[32];
    for (int digits = FLT_DIG; digits < FLT_DECIMAL_DIG; digits++) {
        snprintf(text, sizeof text, "%.*g", digits, (double)value);
        if (strtof(text, NULL) == value) return strtod(text, NULL);
    }
    return value;
}

static json_t *number_value(enum value_type type, uint64_t bits) {
    double real;
    memcpy(&real, &bits, sizeof real);
    switch (type) {
    case I8: return json_integer((int8_t)bits);
    case I16: return json_integer((int16_t)bits);
    case I32: return json_integer((int32_t)bits);
    case U64: return bits > INT64_MAX ? json_real((double)bits) : json_integer((json_int_t)bits);
    case F32: return real_value(widen(f32_from_bits((uint32_t)bits)));
    case F64: return real_value(real);
    case BOOL: return json_boolean(bits);
    default: return json_integer((json_int_t)bits);
    }
}

/* These two leave `*value` NULL when out of memory. */
static bool read_scalar(struct reader *reader, enum value_type type, json_t **value) {
    ud_text text;
    uint64_t bits;
    if (type == STRING) {
        if (!read_string(reader, &text)) return false;
        *value = json_stringn_nocheck(text.data, text.length);
    } else {
        if (!read_unsigned(reader, value_bytes[type], &bits)) return false;
        *value = number_value(type, bits);
    }
    return true;
}

static bool read_list(struct reader *reader, json_t **value) {
    enum value_type type;
    uint64_t count;
    if (!read_list_head(reader, &type, &count)) return false;
    if (type == ARRAY || count > MAX_KEPT_ITEMS - reader->kept_items) {
        *value = json_string("a long or nested list");
        return skip_items(reader, type, count, 0);
    }
    reader->kept_items += count;
    *value = json_array();
    for (uint64_t i = 0; i < count; i++) {
        json_t *item;
        if (!read_scalar(reader, type, &item)) return false;
        if (json_array_append_new(*value, item) != 0) return FAIL_MEMORY(reader->error, "the metadata");
    }
    return true;
}

static bool note_long_list(struct reader *reader, enum value_type type, size_t name) {
    enum value_type item_type = ARRAY;
    uint64_t count = 0;
    if (type == ARRAY && !read_list_head(reader, &item_type, &count)) return false;
    if (item_type != long_lists[name].type && !(item_type == U32 && long_lists[name].type == I32))
        return FAIL(reader->error, UD_ERR_CORRUPT, "it must be a list of %s", long_lists[name].items);
    reader->header->lists[name] = (struct gguf_list){reader->at, count};
    return skip_items(reader, item_type, count, 0);
}

static bool read_value(struct reader *reader, const char *key) {
    json_t *metadata = reader->header->metadata, *value = NULL;
    enum value_type type;
    if (!read_type(reader, &type)) return false;
    for (size_t name = 0; name < LIST_COUNT; name++)
        if (strcmp(key, long_lists[name].key) == 0) return note_long_list(reader, type, name);
    if (json_object_get(metadata, key)) return FAIL(reader->error, UD_ERR_CORRUPT, "it occurs twice");
    const bool ok =
        (type == ARRAY ? read_list(reader, &value) : read_scalar(reader, type, &value)) &&
        (json_object_set(metadata, key, value) == 0 || FAIL_MEMORY(reader->error, "the metadata"));
    json_decref(value);
    return ok;
}

static bool read_pair(struct reader *reader) {
    ud_text name;
    if (!read_name(reader, MAX_KEY_BYTES, &name)) return false;
    char *key = strndup(name.data, name.length);
    if (!key) return FAIL_MEMORY(reader->error, "the metadata");
    const bool ok = read_value(reader, key) || FAIL_IN(reader->error, "key %.200s", key);
    free(key);
    return ok;
}

/* ---- Tensors ---- */

static bool measure(struct gguf_tensor *tensor, ud_error *error) {
    const struct quant_format *format = &tensor->type->format;
    if (tensor->shape[0] % (uint64_t)format->block)
        return FAIL(error, UD_ERR_CORRUPT, "its rows of %" PRIu64 " values are not whole %s blocks of %d",
                    tensor->shape[0], format->name, format->block);
    tensor->size = tensor->type->bytes;
    for (int i = 0; i < GGUF_MAX_RANK; i++)
        if (__builtin_mul_overflow(tensor->size, tensor->shape[i] / (i ? 1 : (uint64_t)format->block),
                                   &tensor->size))
            return FAIL(error, UD_ERR_CORRUPT, "its shape is larger than any file; " DOWNLOAD_AGAIN);
    return true;
}

static bool read_layout(struct reader *reader, struct gguf_tensor *tensor) {
    uint64_t rank, type;
    if (!read_unsigned(reader, 4, &rank)) return false;
    if (rank > GGUF_MAX_RANK)
        return FAIL(reader->error, UD_ERR_CORRUPT, "it has %" PRIu64 " dimensions, but GGUF allows %d", rank,
                    GGUF_MAX_RANK);
    for (uint64_t i = 0; i < rank; i++)
        if (!read_unsigned(reader, 8, &tensor->shape[i])) return false;
    return read_unsigned(reader, 4, &type) && read_unsigned(reader, 8, &tensor->offset) &&
           (tensor->type = block_type_find((uint32_t)type, reader->error)) && measure(tensor, reader->error);
}

static bool read_tensor(struct reader *reader, struct gguf_tensors *tensors) {
    struct gguf_tensor tensor = {.file = reader->file, .shape = {1, 1, 1, 1}};
    ud_text name;
    if (!read_name(reader, GGUF_MAX_NAME - 1, &name)) return false;
    memcpy(tensor.name, name.data, name.length);
    if (!read_layout(reader, &tensor)) return FAIL_IN(reader->error, "tensor %s", tensor.name);
    if (!ARRAY_RESERVE(tensors->items, tensors->capacity, tensors->count + 1))
        return FAIL_MEMORY(reader->error, "the list of tensors");
    tensors->items[tensors->count++] = tensor;
    return true;
}

static int compare_places(const void *left, const void *right) {
    const struct gguf_tensor *a = left, *b = right;
    if (a->offset != b->offset) return a->offset < b->offset ? -1 : 1;
    return (a->size > b->size) - (a->size < b->size);
}

/* Offsets count from the first aligned byte after the header. */
static bool place_tensors(const struct reader *reader, struct gguf_tensor *tensors, size_t count) {
    const json_t *given = json_object_get(reader->header->metadata, "general.alignment");
    const uint64_t alignment = given ? (uint64_t)json_integer_value(given) : 32;
    if (!alignment || alignment > UINT32_MAX || alignment & (alignment - 1))
        return FAIL(reader->error, UD_ERR_CORRUPT, "general.alignment must be a power of two");
    const uint64_t start = ROUND_UP(reader->at, alignment), size = reader->file->size;
    const uint64_t room = size - MIN(start, size);

    qsort(tensors, count, sizeof *tensors, compare_places);
    for (struct gguf_tensor *tensor = tensors; tensor < tensors + count; tensor++) {
        if (tensor->offset > room || tensor->size > room - tensor->offset)
            return FAIL(reader->error, UD_ERR_CORRUPT,
                        "tensor %s, of %" PRIu64 " bytes, does not end within the file's %" PRIu64
                        "; " DOWNLOAD_AGAIN,
                        tensor->name, tensor->size, size);
        tensor->offset += start;
        if (tensor > tensors && tensor->offset < tensor[-1].offset + tensor[-1].size)
            return FAIL(reader->error, UD_ERR_CORRUPT,
                        "tensors %s and %s overlap; download or convert the model again", tensor[-1].name,
                        tensor->name);
    }
    return true;
}

/* ---- The whole ---- */

static bool read_magic(struct reader *reader) {
    static const struct {
        const char *start, *explanation;
    } others[] = {
        {"lmgg", "it is in GGML, the format before GGUF; convert the model again"},
        {"fmgg", "it is in GGMF, a format before GGUF; convert the model again"},
        {"tjgg", "it is in GGJT, a format before GGUF; convert the model again"},
        {"vers", "it looks like a Git LFS pointer; fetch the file itself with `git lfs pull`"},
        {"", "it does not start with \"GGUF\"; download it again"},
    };
    const char *magic = reader->file->size < 4 ? "    " : take(reader, 4);
    if (!magic) return false;
    if (memcmp(magic, "GGUF", 4) == 0) return true;
    size_t i = 0;
    while (memcmp(magic, others[i].start, strlen(others[i].start)) != 0) i++;
    return FAIL(reader->error, UD_ERR_CORRUPT, "not a GGUF file: %s", others[i].explanation);
}

static bool read_version(struct reader *reader) {
    uint64_t version;
    if (!read_unsigned(reader, 4, &version)) return false;
    if (version && !(version & 0xFFFF))
        return FAIL(
            reader->error, UD_ERR_UNSUPPORTED,
            "the file is big-endian; use a little-endian one, or convert it with gguf-convert-endian");
    return version == 2 || version == 3 ||
           FAIL(reader->error, UD_ERR_UNSUPPORTED,
                "GGUF version %" PRIu64 " is not supported, only 2 and 3; convert the model again", version);
}

static bool read_count(struct reader *reader, const char *what, int max, uint64_t *count) {
    enum { LEAST_BYTES_EACH = 13 };
    if (!read_unsigned(reader, 8, count)) return false;
    if (!check_room(reader, *count, LEAST_BYTES_EACH)) return FAIL_IN(reader->error, "the list of %s", what);
    return *count <= (uint64_t)max || FAIL(reader->error, UD_ERR_UNSUPPORTED,
                                           "it has %" PRIu64 " %s, but the limit is %d", *count, what, max);
}

bool gguf_header_read(struct gguf_header *header, const struct weight_file *file,
                      struct gguf_tensors *tensors, ud_error *error) {
    struct reader reader = {.header = header, .file = file, .error = error};
    uint64_t tensor_count = 0, key_count = 0;
    bool ok = ((header->metadata = json_object()) || FAIL_MEMORY(error, "the metadata")) &&
              read_magic(&reader) && read_version(&reader) &&
              read_count(&reader, "tensors", MAX_TENSORS, &tensor_count) &&
              read_count(&reader, "keys", MAX_KEYS, &key_count);
    for (uint64_t i = 0; ok && i < key_count; i++) ok = read_pair(&reader);
    for (uint64_t i = 0; ok && i < tensor_count; i++) ok = read_tensor(&reader, tensors);
    if (ok && tensor_count)
        ok = place_tensors(&reader, tensors->items + tensors->count - tensor_count, tensor_count);
    return ok || FAIL_IN(error, "%s", file->path);
}

void gguf_header_free(struct gguf_header *header) {
    buffer_free(&header->bytes);
    json_decref(header->metadata);
}

ud_text gguf_next_string(const struct gguf_header *header, size_t *offset) {
    uint64_t length;
    memcpy(&length, header->bytes.data + *offset, sizeof length);
    *offset += sizeof length + length;
    return (ud_text){header->bytes.data + *offset - length, length};
}

static uint32_t list_word(const struct gguf_header *header, enum gguf_list_name name, size_t index,
                          uint32_t word) {
    const struct gguf_list *list = &header->lists[name];
    if (index < list->count) memcpy(&word, header->bytes.data + list->offset + 4 * index, sizeof word);
    return word;
}

int32_t gguf_token_type(const struct gguf_header *header, size_t id) {
    return (int32_t)list_word(header, LIST_TOKEN_TYPES, id, GGUF_TOKEN_NORMAL);
}

float gguf_token_score(const struct gguf_header *header, size_t id) {
    return f32_from_bits(list_word(header, LIST_SCORES, id, 0));
}
