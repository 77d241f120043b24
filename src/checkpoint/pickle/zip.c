#include "checkpoint/pickle/zip.h"

#include <inttypes.h>
#include <stdlib.h>

/* Of the fixed parts of the format's records. */
enum { END_BYTES = 22, LOCATOR_BYTES = 20, WIDE_END_BYTES = 56, ENTRY_BYTES = 46, LOCAL_BYTES = 30 };
enum { MAX_COMMENT_BYTES = 65535, MAX_DIRECTORY_BYTES = 64 << 20, WIDE_FIELDS_TAG = 1, ENCRYPTED = 1 };

static bool is_within(const struct weight_file *file, struct extent extent) {
    return extent.offset <= file->size && extent.size <= file->size - extent.offset;
}

static bool read_record(const struct weight_file *file, struct extent extent, const char *signature,
                        unsigned char *record, ud_error *error) {
    const bool within = is_within(file, extent);
    if (within && !weight_file_read(file, extent.offset, extent.size, record, error)) return false;
    return (within && memcmp(record, signature, 4) == 0) ||
           FAIL(error, UD_ERR_CORRUPT, "it has no zip record at byte %" PRIu64 "; " DAMAGED, extent.offset);
}

/* `tail` ends as the file does. Zip64 puts a locator of its wider record just before the usual one. */
static bool read_end(const struct weight_file *file, const unsigned char *tail, size_t size,
                     struct extent *directory, ud_error *error) {
    ptrdiff_t at = (ptrdiff_t)size - END_BYTES;
    while (at >= 0 && memcmp(tail + at, "PK\5\6", 4) != 0) at--;
    if (at < 0)
        return FAIL(error, UD_ERR_CORRUPT,
                    "it is truncated: its zip directory is missing; download it again");
    *directory = (struct extent){little_endian(tail + at + 16, 4), little_endian(tail + at + 12, 4)};
    if (at < LOCATOR_BYTES || memcmp(tail + at - LOCATOR_BYTES, "PK\6\7", 4) != 0) return true;

    unsigned char wide[WIDE_END_BYTES];
    const struct extent record = {little_endian(tail + at - LOCATOR_BYTES + 8, 8), sizeof wide};
    if (!read_record(file, record, "PK\6\6", wide, error)) return false;
    *directory = (struct extent){little_endian(wide + 48, 8), little_endian(wide + 40, 8)};
    return true;
}

static bool find_directory(const struct weight_file *file, struct extent *directory, ud_error *error) {
    const size_t size = MIN(file->size, (uint64_t)LOCATOR_BYTES + END_BYTES + MAX_COMMENT_BYTES);
    unsigned char *tail = allocate_zeroed(size, 1, "a zip directory", error);
    const bool found = tail && weight_file_read(file, file->size - size, size, tail, error) &&
                       read_end(file, tail, size, directory, error);
    free(tail);
    return found && ((is_within(file, *directory) && directory->size <= MAX_DIRECTORY_BYTES) ||
                     FAIL(error, UD_ERR_CORRUPT,
                          "it claims a zip directory of %" PRIu64 " bytes at byte %" PRIu64
                          ", but has %" PRIu64 ", and the limit is %d; " DAMAGED,
                          directory->size, directory->offset, file->size, MAX_DIRECTORY_BYTES));
}

static size_t name_bytes(const unsigned char *entry) {
    return little_endian(entry + 28, 2);
}

static size_t extra_bytes(const unsigned char *entry) {
    return little_endian(entry + 30, 2);
}

static size_t entry_bytes(const unsigned char *entry) {
    return ENTRY_BYTES + name_bytes(entry) + extra_bytes(entry) + little_endian(entry + 32, 2);
}

static bool index_entries(struct zip *zip, size_t size, ud_error *error) {
    for (size_t at = 0; at < size; at += entry_bytes(zip->directory + at)) {
        const unsigned char *entry = zip->directory + at;
        if (size - at < ENTRY_BYTES || memcmp(entry, "PK\1\2", 4) != 0 || size - at < entry_bytes(entry))
            return FAIL(error, UD_ERR_CORRUPT, "its zip directory is broken at byte %zu; " DAMAGED, at);
        const char *name = (const char *)entry + ENTRY_BYTES, *end = name + name_bytes(entry);
        const char *slash = memchr(name, '/', name_bytes(entry));
        if (slash && json_object_setn_new_nocheck(zip->entries, slash + 1, end - slash - 1,
                                                  json_integer((json_int_t)at)) != 0)
            return FAIL_MEMORY(error, "a zip directory");
    }
    return true;
}

bool zip_open(struct zip *zip, const struct weight_file *file, ud_error *error) {
    struct extent directory;
    *zip = (struct zip){.file = file, .entries = json_object()};
    if (!zip->entries) return FAIL_MEMORY(error, "a zip directory");
    return find_directory(file, &directory, error) &&
           (zip->directory = allocate_zeroed(directory.size + 1, 1, "a zip directory", error)) &&
           weight_file_read(file, directory.offset, directory.size, zip->directory, error) &&
           index_entries(zip, directory.size, error);
}

void zip_close(struct zip *zip) {
    json_decref(zip->entries);
    free(zip->directory);
}

bool zip_has(const struct zip *zip, const char *name) {
    return json_object_get(zip->entries, name) != NULL;
}

/* The full size, the stored size and the local record's offset. Those that overflow are in an extra field. */
static void read_places(const unsigned char *entry, uint64_t places[3]) {
    static const int offsets[] = {24, 20, 42};
    const unsigned char *extra = entry + ENTRY_BYTES + name_bytes(entry);
    const size_t size = extra_bytes(entry);
    size_t at = 0;
    while (at + 4 <= size && little_endian(extra + at, 2) != WIDE_FIELDS_TAG)
        at += 4 + little_endian(extra + at + 2, 2);
    at += 4;
    for (size_t i = 0; i < COUNT_OF(offsets); i++) {
        places[i] = little_endian(entry + offsets[i], 4);
        if (places[i] != UINT32_MAX || at + 8 > size) continue;
        places[i] = little_endian(extra + at, 8);
        at += 8;
    }
}

bool zip_find(const struct zip *zip, const char *name, struct extent *data, ud_error *error) {
    const json_t *at = json_object_get(zip->entries, name);
    if (!at) return FAIL(error, UD_ERR_CORRUPT, "it has no record %s; " DAMAGED, name);
    const unsigned char *entry = zip->directory + json_integer_value(at);
    if (little_endian(entry + 10, 2) != 0 || (entry[8] & ENCRYPTED))
        return FAIL(error, UD_ERR_UNSUPPORTED,
                    "its record %s is compressed or encrypted; use the file as torch.save wrote it", name);

    uint64_t places[3];
    unsigned char local[LOCAL_BYTES];
    read_places(entry, places);
    if (!read_record(zip->file, (struct extent){places[2], sizeof local}, "PK\3\4", local, error))
        return false;
    *data = (struct extent){
        places[2] + LOCAL_BYTES + little_endian(local + 26, 2) + little_endian(local + 28, 2), places[0]};
    return (places[0] == places[1] && is_within(zip->file, *data)) ||
           FAIL(error, UD_ERR_CORRUPT,
                "its record %s claims %" PRIu64 " bytes at byte %" PRIu64 ", but the file has %" PRIu64
                "; " DAMAGED,
                name, data->size, data->offset, zip->file->size);
}
