#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/utf8.h"
#include "cli/command.h"
#include "cli/history.h"
#include "cli/reply.h"

enum { MAX_PROMPT_BYTES = 64 << 20 };

struct generate_options {
    char *prompt, *prompt_file, *system;
    bool chat;
};

#define OPTION(field) FLAG_FIELD(struct generate_options, field)

/* clang-format off */
static const struct flag flags[] = {
    {"prompt", "Prompt", FLAG_TEXT, OPTION(prompt),
     .help = "The text to continue. Without it or --prompt-file, stdin is read."},
    {"prompt-file", "Prompt", FLAG_TEXT, OPTION(prompt_file), .value_name = "FILE",
     .help = "Read the prompt from a file, or from stdin with -. One final newline is dropped."},
    {"chat", "Prompt", FLAG_SWITCH, OPTION(chat), .help = "Send the prompt as a message, through the chat template."},
    {"system", "Prompt", FLAG_TEXT, OPTION(system), .may_be_empty = true,
     .help = "The system message. Implies --chat."},
};
/* clang-format on */

static bool check(const struct invocation *invocation, ud_error *error) {
    const struct generate_options *options = invocation->options;
    if (options->prompt && options->prompt_file)
        return FAIL(error, UD_ERR_INVALID, "--prompt and --prompt-file are both given; keep one");
    if (!options->prompt && !options->prompt_file && isatty(STDIN_FILENO))
        return FAIL(error, UD_ERR_INVALID,
                    "a prompt is needed: give --prompt or --prompt-file, or pipe one in");
    return true;
}

static bool read_prompt(const struct generate_options *options, struct buffer *text, ud_error *error) {
    const char *source = "--prompt";
    if (options->prompt) {
        buffer_append_string(text, options->prompt);
        if (text->failed) return FAIL_MEMORY(error, "the prompt");
    } else {
        bool piped = !options->prompt_file || strcmp(options->prompt_file, "-") == 0;
        source = piped ? "stdin" : options->prompt_file;
        if (!(piped ? stream_read_text(stdin, source, MAX_PROMPT_BYTES, text, error)
                    : file_read_text(source, MAX_PROMPT_BYTES, text, error)))
            return false;
        if (text->length && text->data[text->length - 1] == '\n') buffer_truncate(text, text->length - 1);
    }
    if (!text->length)
        return FAIL(error, UD_ERR_INVALID, "%s holds no prompt; give one with --prompt", source);
    return utf8_is_valid(text->data, text->length) ||
           FAIL(error, UD_ERR_INVALID, "%s is not UTF-8 text", source);
}

static ud_generation *start(ud_engine *engine, const struct invocation *invocation, ud_text text,
                            ud_error *error) {
    const struct generate_options *options = invocation->options;
    ud_request request = UD_REQUEST_INIT;
    struct token_list prompt = {0};
    bool encoded;
    if (options->chat || options->system) {
        request = engine_chat_request(engine);
        struct history history = {.engine = engine, .system = options->system};
        encoded = history_encode(&history, 0, text, &prompt, error);
    } else {
        const struct tokenizer *tokenizer = engine_tokenizer(engine, error);
        encoded = tokenizer && tokenizer_encode(tokenizer, text.data, text.length, true, &prompt, error);
        /* A limit that nobody asked for must not get a long prompt refused. */
        size_t context_length = engine_info(engine)->context_length;
        if (prompt.count + request.max_new_tokens > context_length) request.max_new_tokens = -1;
    }
    request.prompt = prompt.ids;
    request.prompt_length = prompt.count;
    ud_generation *generation =
        encoded ? sampling_generate(engine, request, &invocation->sampling, error) : NULL;
    free(prompt.ids);
    return generation;
}

static bool complete(const struct invocation *invocation, ud_text text, ud_error *error) {
    ud_engine *engine = engine_open(&invocation->settings, error);
    if (!engine) return false;
    ud_generation *generation = start(engine, invocation, text, error);
    struct reply reply = {0};
    bool completed = generation && reply_stream(generation, NULL, &reply, error);
    if (reply.text.length && !reply_ends_line(&reply) && isatty(STDOUT_FILENO)) putchar('\n');
    buffer_free(&reply.text);
    ud_engine_close(engine);
    return completed;
}

static bool run(const struct invocation *invocation, ud_error *error) {
    struct buffer text = {0};
    bool completed = read_prompt(invocation->options, &text, error) &&
                     complete(invocation, (ud_text){text.data, text.length}, error);
    buffer_free(&text);
    return completed;
}

const struct command generate_command = {
    .name = "generate",
    .summary = "Continue one prompt, and print only the new text.",
    .usage = "[MODEL] [--prompt TEXT] [FLAGS]",
    .flags = flags,
    .flag_count = COUNT_OF(flags),
    .options_size = sizeof(struct generate_options),
    .samples = true,
    .check = check,
    .run = run,
};
