#include "text/jinja/jinja.h"

#include <stdlib.h>

#include "text/jinja/evaluate.h"

struct jinja_template {
    struct arena arena; /* holds the tree */
    const struct node *body;
};

struct compilation {
    ud_text source;
    const struct node *body;
};

static void compile(struct run *run, void *argument) {
    struct compilation *compilation = argument;
    struct node *body = jinja_parse(run, jinja_lex(run, compilation->source));
    jinja_check(run, body);
    compilation->body = body;
}

struct jinja_template *jinja_compile(const char *source, size_t length, ud_error *error) {
    struct jinja_template *template = calloc(1, sizeof *template);
    if (!template) {
        error_set(error, UD_ERR_MEMORY, "out of memory for a template");
        return NULL;
    }
    struct buffer scratch = {0};
    struct run run = {.limits = JINJA_LIMITS, .text = &scratch, .error = error};
    struct compilation compilation = {.source = {source, length}};
    bool ok = jinja_protect(&run, compile, &compilation);
    buffer_free(&scratch);
    *template = (struct jinja_template){run.arena, compilation.body};
    if (ok) return template;
    jinja_free(template);
    return NULL;
}

void jinja_free(struct jinja_template *template) {
    if (!template) return;
    jinja_arena_rewind(&template->arena, (struct arena){0});
    free(template);
}

struct rendering {
    const struct node *body;
    const json_t *variables;
};

static void render(struct run *run, void *argument) {
    const struct rendering *rendering = argument;
    struct value variables = jinja_from_json(run, rendering->variables);
    if (variables.kind != VALUE_DICT) jinja_fail(run, "a template's variables must be an object");
    struct scope scope = {.names = *variables.dict};
    jinja_execute(run, &scope, rendering->body);
}

bool jinja_render(const struct jinja_template *template, const json_t *variables, struct jinja_limits limits,
                  struct buffer *output, ud_error *error) {
    size_t start = output->length;
    struct run run = {.limits = limits, .text = output, .text_start = start, .error = error};
    bool ok = jinja_protect(&run, render, &(struct rendering){template->body, variables});
    jinja_arena_rewind(&run.arena, (struct arena){0});
    if (!ok) buffer_truncate(output, start);
    return ok;
}
