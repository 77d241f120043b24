#include "text/tokenizer/pre_tokenizer.h"

#include <string.h>

#include "base/utf8.h"
#include "text/tokenizer/byte_alphabet.h"
#include "text/tokenizer/component.h"

/* A split's options are a behavior, and perhaps INVERTED. */
enum { ISOLATED, REMOVED, CONTIGUOUS, MERGED_WITH_PREVIOUS, MERGED_WITH_NEXT, INVERTED = 8 };
static const char *const behaviors[] = {"Isolated",           "Removed",        "Contiguous",
                                        "MergedWithPrevious", "MergedWithNext", NULL};

/* A split sees a text as stretches that match or do not. This says which neighbours stay together, by
 * behavior, whether the first matches, and whether the second does. */
static const bool stays_together[][2][2] = {
    [CONTIGUOUS] = {{true, false}, {false, true}},
    [MERGED_WITH_PREVIOUS] = {{false, true}, {false, false}},
    [MERGED_WITH_NEXT] = {{false, false}, {true, false}},
};

struct splitter {
    const struct step *step;
    struct flow *flow;
    struct piece piece;
    size_t start, end; /* of the word being gathered */
    bool matched;      /* its last stretch */
};

static bool pass_word(struct splitter *splitter) {
    struct piece word = piece_slice(splitter->piece, splitter->start, splitter->end);
    splitter->start = splitter->end;
    if ((splitter->step->options & ~INVERTED) == REMOVED && splitter->matched) return true;
    return flow_pass(splitter->flow, splitter->step, word);
}

static bool add_stretch(struct splitter *splitter, size_t end, bool matched) {
    int options = splitter->step->options;
    if (options & INVERTED) matched = !matched;
    if (!stays_together[options & ~INVERTED][splitter->matched][matched] && !pass_word(splitter))
        return false;
    splitter->end = end;
    splitter->matched = matched;
    return true;
}

static bool step_split(const struct step *step, struct piece piece, struct flow *flow) {
    struct splitter splitter = {.step = step, .flow = flow, .piece = piece};
    struct search search = search_begin(&step->pattern, piece.text);
    enum search_result result;
    while ((result = search_next(&search, &flow->matcher, flow->error)) == SEARCH_FOUND) {
        if (search.start > splitter.end && !add_stretch(&splitter, search.start, false)) return false;
        if (!add_stretch(&splitter, search.end, true)) return false;
    }
    if (result == SEARCH_FAILED) return false;
    if (splitter.end < piece.text.length && !add_stretch(&splitter, piece.text.length, false)) return false;
    return pass_word(&splitter);
}

/* Its option is a prepend_scheme. */
static bool step_ensure_prefix(const struct step *step, struct piece piece, struct flow *flow) {
    bool has_prefix = piece.text.length >= step->content.length &&
                      memcmp(piece.text.data, step->content.data, step->content.length) == 0;
    if (has_prefix || (step->options == PREPEND_FIRST && piece.head == 0))
        return flow_pass(flow, step, piece);
    return step_prepend(step, piece, flow);
}

static bool step_spell_bytes(const struct step *step, struct piece piece, struct flow *flow) {
    struct buffer *out = flow_scratch(flow, step);
    size_t head = 0;
    if (!buffer_reserve(out, 2 * piece.text.length)) return FAIL_MEMORY(flow->error, "tokenizing");
    for (size_t i = 0; i < piece.text.length; i++) {
        out->length += utf8_encode(byte_to_character((uint8_t)piece.text.data[i]), out->data + out->length);
        if (i < piece.head) head = out->length;
    }
    out->data[out->length] = '\0';
    return flow_pass_scratch(flow, step, head);
}

static bool add_regex_split(struct pipeline *pipeline, const char *regex, int behavior, ud_error *error) {
    struct step *step = pipeline_add(pipeline, step_split, (ud_text){0}, behavior, error);
    return step && pattern_set_regex(&step->pattern, (ud_text){regex, strlen(regex)}, error);
}

static bool add_split(void *pipeline, const json_t *json, ud_error *error) {
    int behavior = ISOLATED;
    bool invert = false;
    if (!field_choice(json, "behavior", behaviors, &behavior, error) ||
        !field_flag(json, "invert", &invert, error))
        return false;
    struct step *step =
        pipeline_add(pipeline, step_split, (ud_text){0}, behavior | (invert ? INVERTED : 0), error);
    return step && pattern_read(&step->pattern, json, error);
}

static bool add_byte_level(void *pipeline, const json_t *json, ud_error *error) {
    static const char gpt2_words[] =
        "'(?:[stmd]|re|ve|ll)| ?\\p{L}+| ?\\p{N}+| ?[^\\s\\p{L}\\p{N}]+|\\s+(?!\\S)|\\s+";
    bool add_prefix_space = true, use_regex = true;
    return field_flag(json, "add_prefix_space", &add_prefix_space, error) &&
           field_flag(json, "use_regex", &use_regex, error) &&
           (!add_prefix_space ||
            pipeline_add(pipeline, step_ensure_prefix, LITERAL_TEXT(" "), PREPEND_ALWAYS, error)) &&
           (!use_regex || add_regex_split(pipeline, gpt2_words, ISOLATED, error)) &&
           pipeline_add(pipeline, step_spell_bytes, (ud_text){0}, 0, error);
}

static bool add_digits(void *pipeline, const json_t *json, ud_error *error) {
    /* Here the reference knows Unicode 17. */
    static const char digit[] = "[\\p{N}\\x{11DE0}-\\x{11DE9}\\x{16FF4}-\\x{16FF6}]";
    bool individual = false;
    return field_flag(json, "individual_digits", &individual, error) &&
           add_regex_split(pipeline, digit, individual ? ISOLATED : CONTIGUOUS, error);
}

static bool add_punctuation(void *pipeline, const json_t *json, ud_error *error) {
    /* Here the reference knows Unicode 8, so what came later is left out. */
    static const char mark[] =
        "[\\p{P}$+<=>^`|~\\u166D\\x{111C9}&&[^\\u061D\\u09FD\\u0A76\\u0C77\\u0C84\\u1B4E\\u1B4F\\u1B7D-"
        "\\u1B7F"
        "\\u2E43-\\u2E5D\\x{10D6E}-\\x{10F89}\\x{113D4}-\\x{1145D}\\x{11660}-\\x{116B9}\\x{1183B}-\\x{11FFF}"
        "\\x{12FF1}\\x{12FF2}\\x{16D6D}-\\x{16FE2}\\x{1E5FF}-\\x{1E95F}]]";
    int behavior = ISOLATED;
    return field_choice(json, "behavior", behaviors, &behavior, error) &&
           add_regex_split(pipeline, mark, behavior, error);
}

bool metaspace_read(struct metaspace *metaspace, const json_t *json, ud_error *error) {
    static const char *const schemes[] = {"always", "first", "never", NULL};
    int scheme = PREPEND_ALWAYS;
    bool add_prefix_space = true; /* the older setting */
    metaspace->split = true;
    if (!field_character(json, "replacement", &metaspace->replacement, error) ||
        !field_choice(json, "prepend_scheme", schemes, &scheme, error) ||
        !field_flag(json, "add_prefix_space", &add_prefix_space, error) ||
        !field_flag(json, "split", &metaspace->split, error))
        return false;
    metaspace->scheme = add_prefix_space ? (enum prepend_scheme)scheme : PREPEND_NEVER;
    return true;
}

static bool add_metaspace(void *pipeline, const json_t *json, ud_error *error) {
    struct metaspace metaspace;
    if (!metaspace_read(&metaspace, json, error) ||
        !pipeline_add_substitution(pipeline, LITERAL_TEXT(" "), metaspace.replacement, error))
        return false;
    if (metaspace.scheme != PREPEND_NEVER &&
        !pipeline_add(pipeline, step_ensure_prefix, metaspace.replacement, (int)metaspace.scheme, error))
        return false;
    if (!metaspace.split) return true;
    struct step *step = pipeline_add(pipeline, step_split, (ud_text){0}, MERGED_WITH_NEXT, error);
    return step && pattern_set_literal(&step->pattern, metaspace.replacement, error);
}

bool pre_tokenizer_read(struct pipeline *pipeline, const json_t *description, ud_error *error) {
    static const struct component_type types[] = {
        {"ByteLevel", add_byte_level},    {"Digits", add_digits}, {"Metaspace", add_metaspace},
        {"Punctuation", add_punctuation}, {"Split", add_split},
    };
    static const struct component_family family = {"pre_tokenizer", "pretokenizers", types, COUNT_OF(types)};
    return components_add(&family, description, pipeline, error);
}
