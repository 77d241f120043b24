/* Since PyTorch 1.6 a file is a zip archive, with the pickle in data.pkl and each storage in data/KEY.
 * Before, it was five pickles (a magic number, a version, a description of the machine, the tensors and the
 * storages' keys), and then each storage after its length. A tensor is a view of a storage. */
#include "checkpoint/pickle/pickle.h"

#include <inttypes.h>
#include <stdlib.h>

#include "checkpoint/pickle/machine.h"
#include "checkpoint/pickle/zip.h"

#define LEGACY_MAGIC "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19"
#define LFS_POINTER "version https://git-lfs"
#define STORAGE_FOLDER "data/"
#define SAVE_PLAIN_STATE "save the model's state_dict() alone, or convert it to safetensors"

enum { MAX_PICKLE_BYTES = 32 << 20, MAX_NAME = 256, MAX_KEY = 64, LENGTH_BYTES = 8 };
enum { ID_TYPE = 1, ID_KEY = 2, ID_COUNT = 4, ID_VIEW = 5 }; /* items of a persistent id */
enum { TENSOR_STORAGE, TENSOR_OFFSET, TENSOR_SHAPE, TENSOR_STRIDES, TENSOR_METADATA = 6 }; /* arguments */

struct reader {
    const struct weight_file *file;
    unsigned char *pickle;
    struct machine machine;
    struct value state;
    struct zip zip;
    json_t *legacy_storages; /* NULL in an archive; by key, the size in bytes and then the offset */
};

struct storage {
    const struct stored_type *type;
    char record[sizeof STORAGE_FOLDER + MAX_KEY];
    uint64_t count, bytes;
};

static bool as_size(struct value value, uint64_t *size) {
    *size = (uint64_t)value.number;
    return value.kind == VALUE_INTEGER && value.number >= 0;
}

static bool name_record(const struct reader *reader, struct value key, struct storage *storage) {
    memcpy(storage->record, STORAGE_FOLDER, sizeof STORAGE_FOLDER);
    return machine_text(&reader->machine, key, storage->record + strlen(STORAGE_FOLDER), MAX_KEY);
}

static bool describe_storage(const struct reader *reader, struct value tensor, struct storage *storage,
                             ud_error *error) {
    const struct machine *machine = &reader->machine;
    const struct value id = machine_item(machine, tensor, TENSOR_STORAGE);
    storage->type = value_storage_type(machine_item(machine, id, ID_TYPE));
    return (id.kind == VALUE_STORAGE && storage->type &&
            name_record(reader, machine_item(machine, id, ID_KEY), storage) &&
            as_size(machine_item(machine, id, ID_COUNT), &storage->count) &&
            machine_item(machine, id, ID_VIEW).kind == VALUE_NONE &&
            !__builtin_mul_overflow(storage->count, storage->type->bits / 8, &storage->bytes)) ||
           FAIL(error, UD_ERR_CORRUPT, "its storage is not described as PyTorch does it; " DAMAGED);
}

static bool find_storage(const struct reader *reader, const struct storage *storage, struct extent *data,
                         ud_error *error) {
    const json_t *legacy = json_object_get(reader->legacy_storages, storage->record);
    *data = (struct extent){json_integer_value(json_array_get(legacy, 1)),
                            json_integer_value(json_array_get(legacy, 0))};
    if (!reader->legacy_storages && !zip_find(&reader->zip, storage->record, data, error)) return false;
    return (data->offset && storage->bytes <= data->size) ||
           FAIL(error, UD_ERR_CORRUPT,
                "its storage should have %" PRIu64 " bytes, but has %" PRIu64 "; " DAMAGED, storage->bytes,
                data->offset ? data->size : 0);
}

/* Gives the number of elements, which must lie in row-major order. */
static bool read_shape(const struct machine *machine, struct value tensor, struct stored_tensor *stored,
                       uint64_t *count, ud_error *error) {
    const struct value shape = machine_item(machine, tensor, TENSOR_SHAPE);
    const struct value strides = machine_item(machine, tensor, TENSOR_STRIDES);
    bool valid = shape.kind == VALUE_TUPLE && shape.count == strides.count && shape.count <= KEPT_DIMENSIONS;
    bool dense =
        machine_item(machine, tensor, TENSOR_METADATA).kind == VALUE_NONE; /* which would negate it */
    stored->rank = shape.count;
    *count = 1;
    for (size_t axis = shape.count; valid && axis-- > 0;) {
        uint64_t stride = 0, *length = &stored->shape[axis];
        valid = as_size(machine_item(machine, shape, axis), length) &&
                as_size(machine_item(machine, strides, axis), &stride);
        dense &= *length == 1 || stride == *count;
        valid = valid && !__builtin_mul_overflow(*count, *length, count);
    }
    if (!valid)
        return FAIL(error, UD_ERR_CORRUPT, "its shape is not a list of at most %d sizes; " DAMAGED,
                    KEPT_DIMENSIONS);
    return dense || *count == 0 ||
           FAIL(error, UD_ERR_UNSUPPORTED,
                "it is not contiguous; save it after .contiguous(), or convert the model to safetensors");
}

static bool place_tensor(const struct reader *reader, struct value tensor, struct stored_tensor *stored,
                         ud_error *error) {
    struct storage storage;
    struct extent data;
    uint64_t first, count;
    stored->file = reader->file;
    if (!describe_storage(reader, tensor, &storage, error) || !find_storage(reader, &storage, &data, error) ||
        !read_shape(&reader->machine, tensor, stored, &count, error))
        return false;
    if (!as_size(machine_item(&reader->machine, tensor, TENSOR_OFFSET), &first) || first > storage.count ||
        count > storage.count - first)
        return FAIL(error, UD_ERR_CORRUPT,
                    "it takes %" PRIu64 " elements from element %" PRIu64 " of a storage of %" PRIu64
                    "; " DAMAGED,
                    count, first, storage.count);
    stored->type = storage.type;
    stored->offset = data.offset + first * (storage.type->bits / 8);
    stored->size = count * (storage.type->bits / 8);
    return true;
}

static bool add_tensors(const struct reader *reader, struct catalog *catalog, ud_error *error) {
    struct value key, value;
    if (reader->state.kind != VALUE_CONTAINER)
        return FAIL(error, UD_ERR_UNSUPPORTED, "it does not hold a dict of tensors; " SAVE_PLAIN_STATE);
    for (size_t cursor = 0; machine_next_member(&reader->machine, reader->state, &cursor, &key, &value);) {
        char name[MAX_NAME];
        if (!machine_text(&reader->machine, key, name, sizeof name))
            return FAIL(error, UD_ERR_UNSUPPORTED,
                        "it has a key that is not a name of under %d bytes; " SAVE_PLAIN_STATE, MAX_NAME);
        if (value.kind != VALUE_TENSOR)
            return FAIL(error, UD_ERR_UNSUPPORTED, "its entry %s is not a tensor; " SAVE_PLAIN_STATE, name);
        struct stored_tensor *stored = catalog_add(catalog, name, error);
        if (!stored || !place_tensor(reader, value, stored, error)) return FAIL_IN(error, "tensor %s", name);
    }
    return true;
}

static bool load_pickle(struct reader *reader, struct extent extent, ud_error *error) {
    if (extent.size > MAX_PICKLE_BYTES)
        return FAIL(error, UD_ERR_UNSUPPORTED,
                    "its pickle has %" PRIu64 " bytes, but the limit is %d; " SAVE_PLAIN_STATE, extent.size,
                    MAX_PICKLE_BYTES);
    reader->pickle = allocate_zeroed(extent.size + 1, 1, "a pickle", error);
    reader->machine = (struct machine){.bytes = reader->pickle, .size = extent.size};
    return reader->pickle &&
           weight_file_read(reader->file, extent.offset, extent.size, reader->pickle, error);
}

/* ---- Archives ---- */

static bool check_byte_order(const struct reader *reader, ud_error *error) {
    char order[sizeof "little"] = "";
    struct extent record;
    if (!zip_has(&reader->zip, "byteorder")) return true;
    return zip_find(&reader->zip, "byteorder", &record, error) &&
           weight_file_read(reader->file, record.offset, MIN(record.size, sizeof order - 1), order, error) &&
           (strcmp(order, "little") == 0 ||
            FAIL(error, UD_ERR_UNSUPPORTED,
                 "its byte order is \"%s\", but must be \"little\"; convert it to safetensors", order));
}

static bool open_archive(struct reader *reader, ud_error *error) {
    struct extent pickle;
    return zip_open(&reader->zip, reader->file, error) && check_byte_order(reader, error) &&
           zip_find(&reader->zip, "data.pkl", &pickle, error) && load_pickle(reader, pickle, error) &&
           machine_run(&reader->machine, &reader->state, error);
}

/* ---- The legacy format ---- */

/* Only the tensors tell how large each storage's elements are. */
static bool measure_storages(struct reader *reader, ud_error *error) {
    struct value key, value;
    for (size_t cursor = 0; machine_next_member(&reader->machine, reader->state, &cursor, &key, &value);) {
        struct storage storage;
        if (value.kind != VALUE_TENSOR) continue;
        if (!describe_storage(reader, value, &storage, error)) return FAIL_IN(error, "a tensor");
        const json_int_t bytes = (json_int_t)MIN(storage.bytes, reader->file->size);
        if (json_object_set_new_nocheck(reader->legacy_storages, storage.record, json_pack("[I]", bytes)) !=
            0)
            return FAIL_MEMORY(error, "a pickle");
    }
    return true;
}

/* Those after a storage that no tensor of the dict uses stay unplaced, for its size is unknown. */
static bool place_storages(struct reader *reader, struct value keys, ud_error *error) {
    struct value none, key;
    uint64_t offset = reader->machine.at;
    for (size_t cursor = 0; machine_next_member(&reader->machine, keys, &cursor, &none, &key);) {
        struct storage storage;
        json_t *place = name_record(reader, key, &storage)
                            ? json_object_get(reader->legacy_storages, storage.record)
                            : NULL;
        if (!place) break;
        if (json_array_append_new(place, json_integer((json_int_t)offset + LENGTH_BYTES)) != 0)
            return FAIL_MEMORY(error, "a pickle");
        offset += LENGTH_BYTES + json_integer_value(json_array_get(place, 0));
        if (offset > reader->file->size)
            return FAIL(error, UD_ERR_CORRUPT,
                        "it is truncated: it has only %" PRIu64 " bytes; download it again",
                        reader->file->size);
    }
    return true;
}

static bool open_legacy(struct reader *reader, ud_error *error) {
    enum { STATE = 3, KEYS, PICKLES };
    struct value pickles[PICKLES];
    if (!(reader->legacy_storages = json_object())) return FAIL_MEMORY(error, "a pickle");
    if (!load_pickle(reader, (struct extent){0, MIN(reader->file->size, MAX_PICKLE_BYTES)}, error))
        return false;
    for (int i = 0; i < PICKLES; i++) {
        if (machine_run(&reader->machine, &pickles[i], error)) continue;
        if (reader->machine.overran && reader->file->size > MAX_PICKLE_BYTES)
            error_set(error, UD_ERR_UNSUPPORTED,
                      "its pickle does not end within the limit of %d bytes; " SAVE_PLAIN_STATE,
                      MAX_PICKLE_BYTES);
        return false;
    }
    reader->state = pickles[STATE];
    return measure_storages(reader, error) && place_storages(reader, pickles[KEYS], error);
}

static bool open_either(struct reader *reader, ud_error *error) {
    char start[32] = {0};
    if (!weight_file_read(reader->file, 0, MIN(sizeof start, reader->file->size), start, error)) return false;
    if (memcmp(start, "PK\3\4", 4) == 0) return open_archive(reader, error);
    if (memmem(start, sizeof start, LEGACY_MAGIC, strlen(LEGACY_MAGIC))) return open_legacy(reader, error);
    if (memcmp(start, LFS_POINTER, strlen(LFS_POINTER)) == 0)
        return FAIL(error, UD_ERR_CORRUPT,
                    "it is a Git LFS pointer, not the weights; run `git lfs pull` in its repository");
    return FAIL(error, UD_ERR_CORRUPT, "it was not written by torch.save; download the raw file again");
}

bool pickle_read_header(const struct weight_file *file, struct catalog *catalog, ud_error *error) {
    struct reader reader = {.file = file};
    const bool read = open_either(&reader, error) && add_tensors(&reader, catalog, error);
    json_decref(reader.legacy_storages);
    zip_close(&reader.zip);
    machine_free(&reader.machine);
    free(reader.pickle);
    return read || FAIL_IN(error, "%s", file->path);
}
