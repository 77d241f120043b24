#include "text/tokenizer/normalizer.h"

#include "text/tokenizer/component.h"
#include "text/tokenizer/unicode.h"

/* A step's option is this or a normal form. */
enum { LOWERCASE = (FORM_COMPOSED | FORM_COMPATIBLE) + 1 };

static struct buffer *map_text(const struct step *step, ud_text text, struct flow *flow) {
    struct buffer *out = flow_scratch(flow, step);
    if (step->options == LOWERCASE)
        unicode_lowercase(text, out);
    else
        unicode_normalize(text, step->options, out);
    return out;
}

static bool step_map(const struct step *step, struct piece piece, struct flow *flow) {
    size_t head = map_text(step, (ud_text){piece.text.data, piece.head}, flow)->length;
    const struct buffer *out = map_text(step, piece.text, flow);
    while (head < out->length && ((uint8_t)out->data[head] & 0xC0) == 0x80) head++; /* it took a mark */
    return flow_pass_scratch(flow, step, head);
}

static bool step_strip_space(const struct step *step, struct piece piece, struct flow *flow) {
    if (step->left) piece = piece_slice(piece, unicode_leading_space(piece.text), piece.text.length);
    if (step->right) piece = piece_slice(piece, 0, piece.text.length - unicode_trailing_space(piece.text));
    return flow_pass(flow, step, piece);
}

static bool add_map(void *pipeline, const json_t *json, ud_error *error) {
    /* In the order of the option's values. */
    static const char *const names[] = {"NFD", "NFC", "NFKD", "NFKC", "Lowercase", NULL};
    int form = 0;
    return field_choice(json, "type", names, &form, error) &&
           pipeline_add(pipeline, step_map, (ud_text){0}, form, error);
}

static bool add_prepend(void *pipeline, const json_t *json, ud_error *error) {
    ud_text prefix;
    return field_text(json, "prepend", &prefix, error) &&
           pipeline_add(pipeline, step_prepend, prefix, 0, error);
}

static bool add_replace(void *pipeline, const json_t *json, ud_error *error) {
    return pipeline_add_replace(pipeline, json, error);
}

static bool add_strip(void *pipeline, const json_t *json, ud_error *error) {
    bool left = true, right = true;
    if (!field_flag(json, "strip_left", &left, error) || !field_flag(json, "strip_right", &right, error))
        return false;
    struct step *step = pipeline_add(pipeline, step_strip_space, (ud_text){0}, 0, error);
    if (!step) return false;
    step->left = left;
    step->right = right;
    return true;
}

bool normalizer_read(struct pipeline *pipeline, const json_t *description, ud_error *error) {
    static const struct component_type types[] = {
        {"Lowercase", add_map}, {"NFC", add_map},         {"NFD", add_map},         {"NFKC", add_map},
        {"NFKD", add_map},      {"Prepend", add_prepend}, {"Replace", add_replace}, {"Strip", add_strip},
    };
    static const struct component_family family = {"normalizer", "normalizers", types, COUNT_OF(types)};
    return components_add(&family, description, pipeline, error);
}
