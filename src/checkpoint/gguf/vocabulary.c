/* Describes a GGUF file's tokenizer as its tokenizer.json would, and finds its special tokens and templates.
 */
#include <math.h>
#include <stdlib.h>

#include "base/utf8.h"
#include "checkpoint/config_fields.h"
#include "checkpoint/gguf/internal.h"
#include "checkpoint/gguf/pre_tokenizers.h"
#include "text/tokenizer/source.h"
#include "text/tokenizer/vocabulary.h"

#define PREFIX "tokenizer.ggml."
#define TEMPLATE_KEY "tokenizer.chat_template"
#define SPACE_MARK "\xE2\x96\x81"

/* Finding a piece's merges takes the square of its length. SentencePiece's own limit is 16 characters. */
enum { MAX_PIECE_BYTES = 256 };

/* ---- Special tokens ---- */

enum role { START, END, END_OF_TURN, END_OF_MESSAGE, UNKNOWN, PADDING, ROLE_COUNT };

static const struct {
    const char *key, *variable;
    int piece_id; /* in a SentencePiece vocabulary that does not say */
} roles[ROLE_COUNT] = {
    [START] = {PREFIX "bos_token_id", "bos_token", 1},
    [END] = {PREFIX "eos_token_id", "eos_token", 2},
    [END_OF_TURN] = {PREFIX "eot_token_id", NULL, -1},
    [END_OF_MESSAGE] = {PREFIX "eom_token_id", NULL, -1},
    [UNKNOWN] = {PREFIX "unknown_token_id", "unk_token", 0},
    [PADDING] = {PREFIX "padding_token_id", "pad_token", -1},
};

/* GGUF keeps one of a model's end tokens, so the others are known by their text. */
static const char *const end_texts[] = {"<|endoftext|>", "<|end_of_text|>",
                                        "<|im_end|>",    "<|eot_id|>",
                                        "<|eom_id|>",    "<|return|>",
                                        "<|call|>",      "[EOS]",
                                        "[EOT]",         "<｜end" SPACE_MARK "of" SPACE_MARK "sentence｜>"};

static bool has_pieces(const struct gguf_header *header) {
    return config_is_word(json_object_get(header->metadata, PREFIX "model"), "llama");
}

/* -1 if there is none. Writers mark that with any id outside the vocabulary. */
static int32_t role_id(const struct gguf_header *header, enum role role) {
    const json_t *given = json_object_get(header->metadata, roles[role].key);
    const size_t count = header->lists[LIST_TOKENS].count;
    if (!given) return has_pieces(header) && (size_t)roles[role].piece_id < count ? roles[role].piece_id : -1;
    return config_is_int(given, 0, count ? (int)count - 1 : INT32_MAX) ? (int32_t)json_number_value(given)
                                                                       : -1;
}

/* Empty if there is none, or if it is not UTF-8, as padding need not be. */
static ud_text role_text(const struct gguf_header *header, enum role role) {
    const struct gguf_list *tokens = &header->lists[LIST_TOKENS];
    ud_text text = {"", 0};
    size_t offset = tokens->offset;
    for (int32_t left = tokens->count ? role_id(header, role) : -1; left >= 0; left--)
        text = gguf_next_string(header, &offset);
    return utf8_is_valid(text.data, text.length) ? text : (ud_text){"", 0};
}

static bool ends_generation(ud_text text) {
    for (size_t i = 0; i < COUNT_OF(end_texts); i++)
        if (text.length == strlen(end_texts[i]) && memcmp(text.data, end_texts[i], text.length) == 0)
            return true;
    return false;
}

json_t *gguf_end_tokens(const struct gguf *gguf) {
    const struct gguf_header *header = &gguf->header;
    json_t *ids = json_array();
    bool ok = true;
    for (enum role role = END; role <= END_OF_MESSAGE; role++)
        if (role_id(header, role) >= 0)
            ok &= json_array_append_new(ids, json_integer(role_id(header, role))) == 0;
    for (size_t id = 0, offset = header->lists[LIST_TOKENS].offset; id < header->lists[LIST_TOKENS].count;
         id++)
        if (ends_generation(gguf_next_string(header, &offset)) &&
            gguf_token_type(header, id) == GGUF_TOKEN_CONTROL)
            ok &= json_array_append_new(ids, json_integer((json_int_t)id)) == 0;
    if (ok) return ids;
    json_decref(ids);
    return NULL;
}

/* ---- The vocabulary ---- */

struct reader {
    const struct gguf_header *header;
    struct config_fields fields;
    struct tokenizer_source source;
    ud_error *error;
};

/* Takes over `keys`, which is NULL after a failed allocation. */
static bool describe(struct reader *reader, json_t *keys) {
    return json_object_update_new(reader->source.description, keys) == 0 ||
           FAIL_MEMORY(reader->error, "the tokenizer");
}

static bool check_list(const struct reader *reader, enum gguf_list_name name, const char *key) {
    const struct gguf_list *lists = reader->header->lists;
    return !lists[name].count || lists[name].count == lists[LIST_TOKENS].count ||
           FAIL(reader->error, UD_ERR_CORRUPT, PREFIX "%s has %zu items for %zu tokens", key,
                lists[name].count, lists[LIST_TOKENS].count);
}

static bool add_token(struct reader *reader, ud_text text, size_t id, json_t *added) {
    const int32_t type = gguf_token_type(reader->header, id);
    if (type == GGUF_TOKEN_UNUSED || text.length == 0) return true; /* padding, which has no text */
    if (!utf8_is_valid(text.data, text.length))
        return FAIL(reader->error, UD_ERR_CORRUPT, "token %zu is not UTF-8", id);
    reader->source.tokens[reader->source.token_count++] = (struct source_token){text, (int32_t)id};
    if (type != GGUF_TOKEN_CONTROL && type != GGUF_TOKEN_UNKNOWN && type != GGUF_TOKEN_USER_DEFINED)
        return true;
    return json_array_append_new(added, json_pack("{ss% sb}", "content", text.data, text.length, "special",
                                                  type != GGUF_TOKEN_USER_DEFINED)) == 0 ||
           FAIL_MEMORY(reader->error, "the added tokens");
}

static bool read_tokens(struct reader *reader) {
    const struct gguf_list *list = &reader->header->lists[LIST_TOKENS];
    if (list->count > MAX_TOKEN_IDS)
        return FAIL(reader->error, UD_ERR_UNSUPPORTED, "there are more tokens than the limit of %d",
                    MAX_TOKEN_IDS);
    if (!check_list(reader, LIST_TOKEN_TYPES, "token_type") || !check_list(reader, LIST_SCORES, "scores") ||
        !describe(reader, json_pack("{s[]}", "added_tokens")))
        return false;
    json_t *added = json_object_get(reader->source.description, "added_tokens");
    reader->source.tokens =
        allocate_zeroed(list->count, sizeof *reader->source.tokens, "the vocabulary", reader->error);
    bool ok = reader->source.tokens != NULL;
    for (size_t id = 0, offset = list->offset; ok && id < list->count; id++)
        ok = add_token(reader, gguf_next_string(reader->header, &offset), id, added);
    return ok;
}

static json_t *role_ids(const struct reader *reader, enum role role, bool added) {
    const int32_t id = added ? role_id(reader->header, role) : -1;
    return id < 0 ? json_array() : json_pack("[i]", id);
}

static bool describe_ends(struct reader *reader, bool starts) {
    bool ends = false;
    return config_bool(&reader->fields, PREFIX "add_bos_token", &starts, reader->error) &&
           config_bool(&reader->fields, PREFIX "add_eos_token", &ends, reader->error) &&
           describe(reader,
                    json_pack("{s{ss s[{s{ss}} {s{}} {s{ss}}] s{s{so} s{so}}}}", "post_processor", "type",
                              "TemplateProcessing", "single", "SpecialToken", "id", "start", "Sequence",
                              "SpecialToken", "id", "end", "special_tokens", "start", "ids",
                              role_ids(reader, START, starts), "end", "ids", role_ids(reader, END, ends)));
}

/* ---- Byte-level BPE ---- */

static bool read_merges(struct reader *reader) {
    const struct gguf_list *list = &reader->header->lists[LIST_MERGES];
    struct tokenizer_source *source = &reader->source;
    source->merges = allocate_zeroed(list->count + 1, sizeof *source->merges, "the merges", reader->error);
    for (size_t offset = list->offset; source->merges && source->merge_count < list->count;) {
        const ud_text line = gguf_next_string(reader->header, &offset);
        const char *space = memchr(line.data, ' ', line.length);
        if (!space)
            return FAIL(reader->error, UD_ERR_CORRUPT,
                        "merge %zu is not two tokens with a space between them", source->merge_count + 1);
        const size_t left = (size_t)(space - line.data);
        source->merges[source->merge_count++] =
            (struct source_merge){{line.data, left}, {space + 1, line.length - left - 1}};
    }
    return source->merges != NULL;
}

static bool add_step(struct reader *reader, json_t *step) {
    json_t *sequence = json_object_get(reader->source.description, "pre_tokenizer");
    return json_array_append_new(json_object_get(sequence, "pretokenizers"), step) == 0 ||
           FAIL_MEMORY(reader->error, "the tokenizer");
}

static bool describe_bytes(struct reader *reader) {
    const struct named_pre_tokenizer *named = pre_tokenizer_named(reader->header->metadata);
    if (!named)
        return FAIL_KEY(&reader->fields, PREFIX "pre", reader->error, UD_ERR_UNSUPPORTED,
                        "must name a known way of cutting text into words");
    bool ok = describe(reader, json_pack("{s{s{} s[] sb} s{ss} s{ss s[]}}", "model", "vocab", "merges",
                                         "ignore_merges", named->traits & PRE_WHOLE_WORDS, "decoder", "type",
                                         "ByteLevel", "pre_tokenizer", "type", "Sequence", "pretokenizers"));
    for (size_t i = 0; ok && i < MAX_SPLITS && named->splits[i]; i++)
        ok = add_step(reader, json_pack("{ss s{ss} ss}", "type", "Split", "pattern", "Regex",
                                        named->splits[i], "behavior", "Isolated"));
    return ok &&
           (!(named->traits & PRE_DIGITS) ||
            add_step(reader, json_pack("{ss sb}", "type", "Digits", "individual_digits", true))) &&
           add_step(reader, json_pack("{ss sb sb}", "type", "ByteLevel", "add_prefix_space", false,
                                      "use_regex", named->traits & PRE_GPT2_WORDS)) &&
           (!(named->traits & PRE_COMPOSES) ||
            describe(reader, json_pack("{s{ss}}", "normalizer", "type", "NFC"))) &&
           read_tokens(reader) && read_merges(reader) &&
           describe_ends(reader, named->traits & PRE_STARTS_TEXT);
}

/* ---- SentencePiece ----
 *
 * It joins the neighbours that make the piece with the best score. As merges, that is every cut of every
 * piece into two others, by score. Ties go by id, as in the tokenizer.json files that transformers wrote. */

struct cut {
    struct source_merge merge;
    float score;
    int32_t id, left_id;
};

struct cuts {
    struct cut *items;
    size_t count, capacity;
};

static int compare_cuts(const void *left, const void *right) {
    const struct cut *a = left, *b = right;
    if (a->score != b->score) return a->score > b->score ? -1 : 1;
    return a->id != b->id ? a->id - b->id : a->left_id - b->left_id;
}

static bool add_cuts(struct reader *reader, const struct vocabulary *pieces, struct source_token token,
                     struct cuts *cuts) {
    const ud_text text = token.text;
    const float score = gguf_token_score(reader->header, (size_t)token.id);
    if (isnan(score)) return FAIL(reader->error, UD_ERR_CORRUPT, "the score of token %d is NaN", token.id);
    if (text.length > MAX_PIECE_BYTES)
        return FAIL(reader->error, UD_ERR_UNSUPPORTED, "token %d is longer than the limit of %d bytes",
                    token.id, MAX_PIECE_BYTES);
    for (size_t at = 1; at < text.length; at++) {
        const struct source_merge merge = {{text.data, at}, {text.data + at, text.length - at}};
        const int32_t left_id = vocabulary_find(pieces, merge.left);
        if (left_id < 0 || vocabulary_find(pieces, merge.right) < 0) continue;
        if (!ARRAY_RESERVE(cuts->items, cuts->capacity, cuts->count + 1))
            return FAIL_MEMORY(reader->error, "the merges");
        cuts->items[cuts->count++] = (struct cut){merge, score, token.id, left_id};
    }
    return true;
}

static bool derive_merges(struct reader *reader) {
    struct tokenizer_source *source = &reader->source;
    struct vocabulary pieces = {0};
    struct cuts cuts = {0};
    bool ok = vocabulary_init(&pieces, source->token_count);
    for (size_t i = 0; ok && i < source->token_count; i++)
        ok = vocabulary_set(&pieces, source->tokens[i].text, source->tokens[i].id);
    ok = ok || FAIL_MEMORY(reader->error, "the vocabulary");
    for (size_t i = 0; ok && i < source->token_count; i++)
        if (gguf_token_type(reader->header, (size_t)source->tokens[i].id) == GGUF_TOKEN_NORMAL)
            ok = add_cuts(reader, &pieces, source->tokens[i], &cuts);
    ok = ok && (source->merges =
                    allocate_zeroed(cuts.count + 1, sizeof *source->merges, "the merges", reader->error));
    if (ok && cuts.items) {
        qsort(cuts.items, cuts.count, sizeof *cuts.items, compare_cuts);
        for (size_t i = 0; i < cuts.count; i++) source->merges[source->merge_count++] = cuts.items[i].merge;
    }
    free(cuts.items);
    vocabulary_free(&pieces);
    return ok;
}

static json_t *replacement(const char *from, const char *to) {
    return json_pack("{ss s{ss} ss}", "type", "Replace", "pattern", "String", from, "content", to);
}

static bool describe_pieces(struct reader *reader) {
    static const struct refused_key refused[] = {
        {PREFIX "remove_extra_whitespaces", "squeezing white space", 0},
        {PREFIX "precompiled_charsmap", "SentencePiece's own normalizer", 0},
    };
    bool prefixed = true;
    const ud_text unknown = role_text(reader->header, UNKNOWN);
    return config_refuse(&reader->fields, refused, COUNT_OF(refused), reader->error) &&
           config_bool(&reader->fields, PREFIX "add_space_prefix", &prefixed, reader->error) &&
           read_tokens(reader) && derive_merges(reader) && describe_ends(reader, true) &&
           describe(reader, json_pack("{s{s{} s[] sb sb ss%}}", "model", "vocab", "merges", "byte_fallback",
                                      true, "fuse_unk", true, "unk_token", unknown.data, unknown.length)) &&
           describe(reader, json_pack("{s{ss s[{ss ss} o]}}", "normalizer", "type", "Sequence", "normalizers",
                                      "type", "Prepend", "prepend", prefixed ? SPACE_MARK : "",
                                      replacement(" ", SPACE_MARK))) &&
           describe(reader,
                    json_pack("{s{ss s[o {ss} {ss} {ss ss si si}]}}", "decoder", "type", "Sequence",
                              "decoders", replacement(SPACE_MARK, " "), "type", "ByteFallback", "type",
                              "Fuse", "type", "Strip", "content", " ", "start", prefixed, "stop", 0));
}

/* ---- The whole ---- */

static bool describe_tokenizer(struct reader *reader) {
    static const struct refused_key refused[] = {
        {PREFIX "normalizer.lowercase", "lower-casing", 0},
        {PREFIX "normalizer.strip_accents", "stripping accents", 0},
        {PREFIX "suppress_tokens", "suppressed tokens", 0},
    };
    if (reader->header->lists[LIST_TOKENS].count == 0)
        return FAIL(reader->error, UD_ERR_NOT_FOUND, "it holds no tokenizer");
    if (!(reader->source.description = json_object())) return FAIL_MEMORY(reader->error, "the tokenizer");
    if (!config_fields_open(&reader->fields, reader->header->metadata, NULL, reader->error) ||
        !config_refuse(&reader->fields, refused, COUNT_OF(refused), reader->error))
        return false;
    reader->source.eos_token = role_text(reader->header, END);
    if (has_pieces(reader->header)) return describe_pieces(reader);
    if (config_is_word(config_value(&reader->fields, PREFIX "model"), "gpt2")) return describe_bytes(reader);
    return FAIL_KEY(&reader->fields, PREFIX "model", reader->error, UD_ERR_UNSUPPORTED,
                    "must be \"gpt2\" or \"llama\"");
}

struct tokenizer *gguf_load_tokenizer(const struct gguf *gguf, ud_error *error) {
    struct reader reader = {.header = &gguf->header, .error = error};
    struct tokenizer *tokenizer = describe_tokenizer(&reader) ? tokenizer_build(&reader.source, error) : NULL;
    tokenizer_source_free(&reader.source);
    config_fields_close(&reader.fields);
    if (!tokenizer) {
        const ud_error cause = *error;
        error_set(error, cause.status, "%s: %s; give --tokenizer-path the original model's folder or hub id",
                  gguf->path, cause.message);
    }
    return tokenizer;
}

/* What tokenizer_config.json would hold. */
static json_t *describe_chat(const struct gguf_header *header) {
    const size_t length = strlen(TEMPLATE_KEY);
    json_t *config = json_pack("{s{}}", "chat_template"), *value;
    json_t *templates = json_object_get(config, "chat_template");
    const char *key;
    bool ok = config != NULL;
    json_object_foreach(header->metadata, key, value) {
        if (ok && strncmp(key, TEMPLATE_KEY, length) == 0 && (key[length] == '.' || !key[length]))
            ok = json_object_set(templates, key[length] ? key + length + 1 : "default", value) == 0;
    }
    for (enum role role = 0; ok && role < ROLE_COUNT; role++) {
        const ud_text text = roles[role].variable ? role_text(header, role) : (ud_text){0};
        if (text.length)
            ok = json_object_set_new(config, roles[role].variable, json_stringn(text.data, text.length)) == 0;
    }
    if (ok) return config;
    json_decref(config);
    return NULL;
}

struct chat_template *gguf_load_chat_template(const struct gguf *gguf, const char *choice, ud_error *error) {
    json_t *config = describe_chat(&gguf->header);
    if (!config) error_set_memory(error, "a chat template");
    struct chat_template *template = config ? chat_template_build(config, choice, error) : NULL;
    json_decref(config);
    return template;
}
