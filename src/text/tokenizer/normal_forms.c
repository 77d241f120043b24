/* NFC, NFD, NFKC and NFKD from utf8proc's data. Its own routine orders marks in quadratic time. */
#include <stdlib.h>
#include <utf8proc.h>

#include "base/utf8.h"
#include "text/tokenizer/unicode.h"

enum { MAX_DECOMPOSITION = 18, HANGUL_BEFORE_FINALS = 0x11A7 };

/* Marks and decomposable characters added from Unicode 10 to 15, which the reference leaves alone. */
static const struct unicode_range unknown[] = {
    {0x7FD, 0x7FD, ""},     {0x898, 0x89F, ""},     {0x8CA, 0x8D3, ""},     {0x9FE, 0x9FE, ""},
    {0xC3C, 0xC3C, ""},     {0xD3B, 0xD3C, ""},     {0xEBA, 0xEBA, ""},     {0x1715, 0x1715, ""},
    {0x1ABF, 0x1ACE, ""},   {0x1DF6, 0x1DFA, ""},   {0x32FF, 0x32FF, ""},   {0xA7F2, 0xA7F4, ""},
    {0xA82C, 0xA82C, ""},   {0xAB69, 0xAB69, ""},   {0x10781, 0x10785, ""}, {0x10787, 0x107B0, ""},
    {0x107B2, 0x107BA, ""}, {0x10D24, 0x10D27, ""}, {0x10EAB, 0x10EAC, ""}, {0x10EFD, 0x10EFF, ""},
    {0x10F46, 0x10F50, ""}, {0x10F82, 0x10F85, ""}, {0x11070, 0x11070, ""}, {0x1133B, 0x1133B, ""},
    {0x1145E, 0x1145E, ""}, {0x11839, 0x1183A, ""}, {0x11938, 0x11938, ""}, {0x1193D, 0x1193E, ""},
    {0x11943, 0x11943, ""}, {0x119E0, 0x119E0, ""}, {0x11A34, 0x11A34, ""}, {0x11A47, 0x11A47, ""},
    {0x11A99, 0x11A99, ""}, {0x11D42, 0x11D42, ""}, {0x11D44, 0x11D45, ""}, {0x11D97, 0x11D97, ""},
    {0x11F41, 0x11F42, ""}, {0x16FF0, 0x16FF1, ""}, {0x1E030, 0x1E06D, ""}, {0x1E08F, 0x1E08F, ""},
    {0x1E130, 0x1E136, ""}, {0x1E2AE, 0x1E2AE, ""}, {0x1E2EC, 0x1E2EF, ""}, {0x1E4EC, 0x1E4EF, ""},
    {0x1F16C, 0x1F16C, ""}, {0x1FBF0, 0x1FBF9, ""},
};

struct character {
    int32_t code;
    int32_t rank; /* the combining class; 0 for a starter */
    size_t position;
};

/* Decomposed characters that are not yet written: at most one starter, and the marks after it. */
struct cluster {
    struct character *items;
    size_t count, capacity;
};

static bool is_unknown(int32_t code) {
    return code >= unknown[0].first &&
           bsearch(&code, unknown, COUNT_OF(unknown), sizeof *unknown, unicode_compare_range);
}

static int compare_marks(const void *left, const void *right) {
    const struct character *a = left, *b = right;
    return a->rank != b->rank ? a->rank - b->rank : (a->position > b->position) - (a->position < b->position);
}

static bool combine(struct character *starter, int32_t next) {
    /* utf8proc 2.8 swallows U+11A7 after a syllable. */
    if (starter->rank != 0 || next == HANGUL_BEFORE_FINALS) return false;
    int32_t pair[] = {starter->code, next};
    if (utf8proc_normalize_utf32(pair, 2, UTF8PROC_COMPOSE | UTF8PROC_STABLE) != 1 || is_unknown(pair[0]))
        return false;
    starter->code = pair[0];
    return true;
}

/* Orders the marks, and joins to the starter those that can be joined. */
static void settle(struct cluster *cluster, int form) {
    if (cluster->count < 2) return;
    struct character *items = cluster->items;
    qsort(items, cluster->count, sizeof *items, compare_marks);
    if (!(form & FORM_COMPOSED)) return;
    size_t kept = 1;
    for (size_t i = 1; i < cluster->count; i++)
        if (items[kept - 1].rank == items[i].rank || !combine(items, items[i].code)) items[kept++] = items[i];
    cluster->count = kept;
}

static void write_cluster(struct cluster *cluster, struct buffer *out) {
    for (size_t i = 0; i < cluster->count; i++) unicode_append(out, cluster->items[i].code);
    cluster->count = 0;
}

static void add_character(struct cluster *cluster, int32_t code, int rank, int form, struct buffer *out) {
    if (rank == 0) {
        settle(cluster, form);
        if (form & FORM_COMPOSED && cluster->count == 1 && combine(cluster->items, code)) return;
        write_cluster(cluster, out);
    }
    if (!ARRAY_RESERVE(cluster->items, cluster->capacity, cluster->count + 1)) {
        out->failed = true;
        return;
    }
    cluster->items[cluster->count] = (struct character){code, rank, cluster->count};
    cluster->count++;
}

static void add_decomposed(struct cluster *cluster, int32_t code, int form, struct buffer *out) {
    if (is_unknown(code)) {
        add_character(cluster, code, 0, form, out);
        return;
    }
    int32_t parts[MAX_DECOMPOSITION];
    int options = UTF8PROC_DECOMPOSE | (form & FORM_COMPATIBLE ? UTF8PROC_COMPAT : 0);
    utf8proc_ssize_t count = utf8proc_decompose_char(code, parts, MAX_DECOMPOSITION, options, NULL);
    for (utf8proc_ssize_t i = 0; i < MIN(count, MAX_DECOMPOSITION); i++)
        add_character(cluster, parts[i], utf8proc_get_property(parts[i])->combining_class, form, out);
}

void unicode_normalize(ud_text text, int form, struct buffer *out) {
    struct cluster cluster = {0};
    for (size_t at = 0; at < text.length;) {
        /* ASCII never changes, but for the last of a run, which may take a mark. */
        size_t end = at;
        while (end < text.length && (uint8_t)text.data[end] < 0x80) end++;
        if (end > at + 1) {
            settle(&cluster, form);
            write_cluster(&cluster, out);
            buffer_append(out, text.data + at, end - 1 - at);
            at = end - 1;
        }
        int32_t code;
        at += utf8_decode(text.data + at, text.length - at, &code);
        add_decomposed(&cluster, code, form, out);
    }
    settle(&cluster, form);
    write_cluster(&cluster, out);
    free(cluster.items);
}
