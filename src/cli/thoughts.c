#include "cli/thoughts.h"

#include <unistd.h>

#include "cli/reply.h"

static void close_thought(struct thoughts *thoughts) {
    if (thoughts->is_showing) fputs("\n[end of thinking]\n", stderr);
    thoughts->is_showing = false;
}

/* Each piece is dimmed by itself, so that the terminal is left as it was however the program ends. */
static void show(struct thoughts *thoughts, const struct buffer *thought) {
    const bool dims = isatty(STDERR_FILENO);
    if (!thoughts->is_showing) fputs("[thinking]\n", stderr);
    thoughts->is_showing = true;
    if (dims) fputs("\x1b[2m", stderr);
    reply_print(stderr, (ud_text){thought->data, thought->length});
    if (dims) fputs("\x1b[22m", stderr);
}

bool thoughts_filter(void *context, ud_text *text, bool is_last, ud_error *error) {
    struct thoughts *thoughts = context;
    if (!thoughts->parser && !(thoughts->parser = reply_parser_new(&thoughts->syntax)))
        return FAIL_MEMORY(error, "the reply");
    struct reply_parts *parts = reply_parser_parts(thoughts->parser);
    buffer_truncate(&parts->thought, 0);
    buffer_truncate(&parts->text, 0);
    if (!reply_parser_push(thoughts->parser, *text, is_last)) return FAIL_MEMORY(error, "the reply");

    if (parts->thought.length) show(thoughts, &parts->thought);
    if (!reply_parser_is_thinking(thoughts->parser)) close_thought(thoughts);
    *text = (ud_text){parts->text.data, parts->text.length};
    return true;
}

void thoughts_end(struct thoughts *thoughts) {
    close_thought(thoughts);
    reply_parser_free(thoughts->parser);
    thoughts->parser = NULL;
}
