/* What the targets share. An input is a list of named parts; README.md gives the format. */
#pragma once

#include <jansson.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "base/error.h"

enum { MAX_PARTS = 16 };

/* Both have a NUL after them, and a body is an allocation of its own, so that ASan sees a read past it. */
struct part {
    ud_text name, body;
};

struct input {
    struct part parts[MAX_PARTS];
    size_t count;
    uint64_t hash; /* seeds the target's own choices */
};

void input_split(struct input *input, const uint8_t *bytes, size_t size);
void input_free(struct input *input);

/* Its `data` is NULL if the input has no such part. */
ud_text input_part(const struct input *input, const char *name);

/* NULL unless the part is a JSON object or array. */
json_t *input_json(const struct input *input, const char *name);

/* ---- Files. Targets name them, and never the input. ---- */

/* It is emptied after each input. */
const char *scratch_folder(void);
void scratch_write(const char *name, ud_text contents);

/* Writes those of the parts that the input has, each under its name. The list ends with NULL. */
void scratch_write_parts(const struct input *input, const char *const *names);

/* ---- Targets ---- */

/* Returns whether the input was accepted. A property that does not hold aborts. */
typedef bool fuzz_target(const struct input *input, ud_error *error);
fuzz_target fuzz_config, fuzz_flags, fuzz_gguf, fuzz_grammar, fuzz_jinja, fuzz_pickle, fuzz_reply,
    fuzz_request, fuzz_safetensors, fuzz_tokenizer;

/* The value of --NAME=VALUE among the arguments, which must have it. */
const char *harness_option(char **arguments, const char *name);

void harness_start(char **arguments);
bool harness_run(const uint8_t *bytes, size_t size, ud_error *error);

/* The tiny model that seeds.py writes, for targets that need one besides their input. */
const char *harness_model(void);
const struct tokenizer *harness_tokenizer(void);

/* ---- Properties ---- */

#define CHECK(property) ((property) ? (void)0 : check_failed(__FILE__, __LINE__, #property))
_Noreturn void check_failed(const char *file, int line, const char *property);

/* A failure must blame the input, in one line. */
void check_refusal(const ud_error *error);

static inline bool checked(bool ok, const ud_error *error) {
    if (!ok) check_refusal(error);
    return ok;
}

static inline bool buffers_equal(const struct buffer *a, const struct buffer *b) {
    return a->length == b->length && memcmp(buffer_string(a), buffer_string(b), a->length) == 0;
}
