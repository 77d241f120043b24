#include "checkpoint/quant/plane.h"

#include <stdlib.h>

#include "base/minifloat.h"

enum {
    KEPT_PLANES = 9, /* the codes, scales and zero points of q, k and v */
    TILE_COLUMNS =
        64, /* few enough that their lines stay in the processor's cache from one row to the next */
};

/* ---- Geometry ---- */

static size_t word_bytes(const struct plane *plane) {
    return plane->stored->type->bits / 8;
}

static size_t words_for(const struct plane *plane, size_t fields) {
    return DIV_UP(fields * plane->bits, (size_t)plane->stored->type->bits);
}

void plane_stored_shape(const struct plane *plane, uint64_t shape[3]) {
    const size_t down = plane->order.transposed ? plane->columns : plane->rows;
    const size_t across = plane->order.transposed ? plane->rows : plane->columns;
    shape[0] = plane->count;
    shape[1] = plane->order.packed_down ? words_for(plane, down) : down;
    shape[2] = plane->order.packed_down ? across : words_for(plane, across);
}

/* ---- Transposed planes ---- */

struct cached_plane {
    struct cached_plane *earlier;
    const struct stored_tensor *stored;
    int readers;
    uint32_t words[];
};

void plane_cache_init(struct plane_cache *cache) {
    cache->latest = NULL;
    pthread_mutex_init(&cache->mutex, NULL);
}

static void trim_cache(struct plane_cache *cache, int kept) {
    for (struct cached_plane **link = &cache->latest, *entry; (entry = *link);) {
        if (kept-- > 0 || entry->readers) {
            link = &entry->earlier;
        } else {
            *link = entry->earlier;
            free(entry);
        }
    }
}

void plane_cache_free(struct plane_cache *cache) {
    trim_cache(cache, 0);
    pthread_mutex_destroy(&cache->mutex);
}

static struct cached_plane *read_whole(const struct plane *plane, ud_error *error) {
    const struct stored_tensor *stored = plane->stored;
    struct cached_plane *entry = allocate_zeroed(1, sizeof *entry + stored->size, stored->tensor.name, error);
    if (!entry || !weight_file_read(stored->file, stored->offset, stored->size, entry->words, error)) {
        free(entry);
        return NULL;
    }
    entry->stored = stored;
    for (size_t i = 0; plane->word_addend && i < stored->size / sizeof *entry->words; i++)
        entry->words[i] += plane->word_addend;
    return entry;
}

/* Other threads wait while it is read, but they are after the same matrix. */
static struct cached_plane *acquire(const struct plane *plane, ud_error *error) {
    struct plane_cache *cache = plane->cache;
    pthread_mutex_lock(&cache->mutex);
    struct cached_plane **link = &cache->latest, *entry;
    while ((entry = *link) && entry->stored != plane->stored) link = &entry->earlier;
    if (entry) {
        *link = entry->earlier;
    } else {
        trim_cache(cache, KEPT_PLANES - 1);
        entry = read_whole(plane, error);
    }
    if (entry) {
        entry->earlier = cache->latest;
        entry->readers++;
        cache->latest = entry;
    }
    pthread_mutex_unlock(&cache->mutex);
    return entry;
}

/* ---- The lines that hold some rows ---- */

struct window {
    const struct plane *plane;
    uint8_t *lines;
    size_t first_line, line_bytes;
    struct cached_plane *cached; /* or NULL, if it owns the lines */
};

/* close_window is safe either way. */
static bool open_window(struct window *window, const struct plane *plane, size_t matrix, size_t first_row,
                        size_t row_count, ud_error *error) {
    const struct stored_tensor *stored = plane->stored;
    uint64_t shape[3];
    plane_stored_shape(plane, shape);
    *window = (struct window){.plane = plane, .line_bytes = shape[2] * word_bytes(plane)};
    const size_t start = matrix * shape[1] * window->line_bytes, end_row = first_row + row_count;
    if (plane->order.transposed) {
        if ((window->cached = acquire(plane, error)))
            window->lines = (uint8_t *)window->cached->words + start;
        return window->cached != NULL;
    }
    const bool down = plane->order.packed_down;
    window->first_line = down ? first_row * plane->bits / stored->type->bits : first_row;
    const size_t size =
        ((down ? words_for(plane, end_row) : end_row) - window->first_line) * window->line_bytes;
    return (window->lines = allocate_zeroed(1, size, stored->tensor.name, error)) &&
           weight_file_read(stored->file, stored->offset + start + window->first_line * window->line_bytes,
                            size, window->lines, error);
}

static void close_window(struct window *window) {
    if (!window->cached) {
        free(window->lines);
        return;
    }
    pthread_mutex_lock(&window->plane->cache->mutex);
    window->cached->readers--;
    pthread_mutex_unlock(&window->plane->cache->mutex);
}

/* ---- Fields ---- */

/* From 32-bit words `stride` bytes apart. A field may straddle two. */
static void unpack_words(const uint8_t *in, size_t stride, int bits, size_t count, uint8_t *out) {
    uint64_t pending = 0;
    int held = 0;
    for (size_t i = 0; i < count; i++, pending >>= bits, held -= bits) {
        if (held < bits) {
            uint32_t word;
            memcpy(&word, in, sizeof word);
            pending |= (uint64_t)word << held;
            held += 32;
            in += stride;
        }
        out[i] = (uint8_t)(pending & ((1u << bits) - 1));
    }
}

static void unpack_nibbles(const uint8_t *restrict in, size_t count, uint8_t *restrict out) {
    for (size_t i = 0; i < count / 2; i++) {
        out[2 * i] = in[i] & 15;
        out[2 * i + 1] = in[i] >> 4;
    }
    if (count % 2) out[count - 1] = in[count / 2] & 15;
}

/* Where neighbouring columns share a word. `first` begins one. */
static void unpack_row(const struct window *window, size_t row, size_t first, size_t count, uint8_t *out) {
    const struct plane *plane = window->plane;
    const int bits = plane->bits;
    if (plane->order.transposed) {
        const uint8_t *in =
            window->lines + words_for(plane, first) * window->line_bytes + row * sizeof(uint32_t);
        unpack_words(in, window->line_bytes, bits, count, out);
        return;
    }
    const uint8_t *in = window->lines + (row - window->first_line) * window->line_bytes + first * bits / 8;
    if (bits == 8)
        memcpy(out, in, count);
    else if (bits == 4)
        unpack_nibbles(in, count, out);
    else
        unpack_words(in, sizeof(uint32_t), bits, count, out);
}

/* Of the bytes that the first column's fields fill. */
static const uint8_t *column_byte(const struct window *window, size_t index) {
    const size_t size = word_bytes(window->plane);
    if (window->plane->order.transposed) return window->lines + index;
    return window->lines + (index / size - window->first_line) * window->line_bytes + index % size;
}

/* Where neighbouring rows share a word. */
static void pick_row(const struct window *window, size_t row, size_t first, size_t count,
                     uint8_t *restrict out) {
    const struct plane *plane = window->plane;
    const size_t place = plane->order.evens_first ? row / 8 * 8 + row % 2 * 4 + row % 8 / 2 : row;
    const size_t bit = place * plane->bits,
                 stride = plane->order.transposed ? window->line_bytes : word_bytes(plane);
    const uint8_t *low = column_byte(window, bit / 8),
                  *high = column_byte(window, (bit + plane->bits - 1) / 8);
    const unsigned shift = bit % 8, mask = (1u << plane->bits) - 1;
    for (size_t i = 0, at = first * stride; i < count; i++, at += stride)
        out[i] = (uint8_t)((unsigned)(low[at] | high[at] << 8) >> shift & mask);
}

/* The same for all eight rows of AWQ's words, so that each is fetched once: they lie far apart. */
static void pick_eight_rows(const struct window *window, size_t row, size_t first, size_t count,
                            uint8_t *restrict out, size_t stride) {
    uint32_t words[TILE_COLUMNS] = {0};
    for (size_t i = 0; i < count; i++)
        memcpy(&words[i], window->lines + (first + i) * window->line_bytes + row / 2, sizeof *words);
    for (size_t nibble = 0; nibble < 8; nibble++) {
        uint8_t fields[TILE_COLUMNS];
        for (size_t i = 0; i < TILE_COLUMNS; i++) fields[i] = words[i] >> 4 * nibble & 15;
        memcpy(out + (nibble % 4 * 2 + nibble / 4) * stride, fields, count);
    }
}

/* Returns how many of the `rows` it has done. */
static size_t read_tile(const struct window *window, size_t row, size_t rows, size_t first, size_t count,
                        uint8_t *out, size_t stride) {
    const struct plane_order order = window->plane->order;
    if (order.evens_first && row % 8 == 0 && rows >= 8) {
        pick_eight_rows(window, row, first, count, out, stride);
        return 8;
    }
    (order.transposed == order.packed_down ? unpack_row : pick_row)(window, row, first, count, out);
    return 1;
}

bool plane_read_fields(const struct plane *plane, size_t matrix, size_t first_row, size_t row_count,
                       uint8_t *out, size_t stride, ud_error *error) {
    const size_t tile = plane->order.transposed ? TILE_COLUMNS : plane->columns;
    struct window window;
    const bool opened = open_window(&window, plane, matrix, first_row, row_count, error);
    for (size_t first = 0; opened && first < plane->columns; first += tile)
        for (size_t done = 0; done < row_count;)
            done += read_tile(&window, first_row + done, row_count - done, first,
                              MIN(tile, plane->columns - first), out + done * stride + first, stride);
    close_window(&window);
    return opened;
}

/* ---- Floats ---- */

static float float_at(const struct stored_type *type, const void *array, size_t index) {
    if (type->dtype != DTYPE_COUNT) return dtype_get(type->dtype, array, index);
    return type->bits == 8 ? e8m0_to_f32(((const uint8_t *)array)[index]) : ((const float *)array)[2 * index];
}

bool plane_read_floats(const struct plane *plane, size_t matrix, size_t first_row, size_t row_count,
                       float *out, size_t stride, ud_error *error) {
    struct window window;
    const bool opened = open_window(&window, plane, matrix, first_row, row_count, error);
    for (size_t column = 0; opened && column < plane->columns; column++)
        for (size_t i = 0; i < row_count; i++) {
            const size_t index =
                plane->order.transposed ? column * plane->rows + first_row + i : i * plane->columns + column;
            out[i * (stride / sizeof *out) + column] = float_at(plane->stored->type, window.lines, index);
        }
    close_window(&window);
    return opened;
}
