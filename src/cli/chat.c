/* Each line of stdin is a message. Answers go to stdout, and thoughts and all else to stderr. */
#include <ctype.h>
#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/select.h>
#include <unistd.h>

#include "cli/command.h"
#include "cli/history.h"
#include "cli/reply.h"
#include "cli/thoughts.h"
#include "text/reply/habits.h"

enum { MAX_LINE_BYTES = 64 << 20 };

struct chat_options {
    char *system;
};

static const struct flag flags[] = {
    {"system", "Prompt", FLAG_TEXT, FLAG_FIELD(struct chat_options, system), .may_be_empty = true,
     .help = "The system message."},
};

static const char instructions[] =
    "/reset forgets the conversation, /exit or Ctrl-D ends it, and Ctrl-C stops a reply";

struct chat {
    ud_engine *engine;
    const struct sampling_options *sampling;
    const struct tokenizer *tokenizer;
    const struct thought_form *thoughts; /* NULL if the model marks none */
    struct history history;
    struct token_list prompt;
    struct buffer line;
    bool interactive, ended;
};

static volatile sig_atomic_t interrupted;

static void note_interrupt(int signal_number) {
    (void)signal_number;
    interrupted = true;
}

static void remark(const char *text) {
    fprintf(stderr, "[%s]\n", text);
}

/* Encodes the prompt with as many of the latest exchanges as leave room for a reply. `*first` is the oldest
 * message kept. */
static bool fit_prompt(struct chat *chat, ud_text question, size_t *first, ud_error *error) {
    size_t longest = engine_info(chat->engine)->max_prompt_tokens, room = longest / 4;
    if (chat->sampling->max_new_tokens > 0) room = MIN(room, (size_t)chat->sampling->max_new_tokens);
    size_t count = json_array_size(chat->history.turns);

    *first = 0;
    if (!history_encode(&chat->history, 0, question, &chat->prompt, error)) return false;
    if (chat->prompt.count + room <= longest) return true;

    if (!history_encode(&chat->history, count, question, &chat->prompt, error)) return false;
    if (chat->prompt.count > longest)
        return FAIL(error, UD_ERR_INVALID,
                    "this message takes %zu tokens, but a prompt may have %zu; shorten it",
                    chat->prompt.count, longest);
    while (*first < count) {
        *first += 2;
        if (!history_encode(&chat->history, *first, question, &chat->prompt, error)) return false;
        if (chat->prompt.count + room <= longest) break;
    }
    return true;
}

static ud_generation *start_reply(struct chat *chat, enum reply_start start, ud_error *error) {
    ud_request request = engine_chat_request(chat->engine);
    request.prompt = chat->prompt.ids;
    request.prompt_length = chat->prompt.count;
    request.skip_special_tokens = !forms_use_special_tokens(chat->thoughts, NULL, chat->tokenizer);
    if (start == REPLY_THINKS)
        request.reasoning_end = (ud_text){chat->thoughts->close, strlen(chat->thoughts->close)};
    struct sampling_options sampling = *chat->sampling;
    int64_t left = engine_info(chat->engine)->context_length - (int64_t)chat->prompt.count;
    if (sampling.max_new_tokens > left) sampling.max_new_tokens = -1;
    return sampling_generate(chat->engine, request, &sampling, error);
}

static bool answer(struct chat *chat, ud_text question, ud_error *error) {
    size_t first;
    if (!fit_prompt(chat, question, &first, error)) return false;
    const enum reply_start start = reply_start_after(chat->thoughts, chat->tokenizer, &chat->prompt, 0);
    ud_generation *generation = start_reply(chat, start, error);
    if (!generation) return false;
    if (first) remark("the context is full, so the oldest messages are forgotten");

    struct thoughts thoughts = {.syntax = {.thoughts = chat->thoughts, .start = start}};
    struct reply reply = {.filter = thoughts_filter, .context = &thoughts};
    bool answered = reply_stream(generation, chat->interactive ? &interrupted : NULL, &reply, error);
    thoughts_end(&thoughts);
    if (!reply_ends_line(&reply)) putchar('\n');
    answered = answered && stdout_flush(error) &&
               history_advance(&chat->history, first, question, (ud_text){reply.text.data, reply.text.length},
                               error);
    if (reply.finish == UD_FINISH_LENGTH && (int64_t)reply.token_count != chat->sampling->max_new_tokens)
        remark("the reply reached the end of the context");
    buffer_free(&reply.text);
    return answered;
}

/* One word after a slash. A message such as "/etc/hosts is empty" is not one. */
static bool is_command(const char *line) {
    size_t letters = *line == '/' ? strspn(line + 1, "abcdefghijklmnopqrstuvwxyz?") : 0;
    return letters && !line[1 + letters];
}

static bool handle_line(struct chat *chat, ud_error *error) {
    struct buffer *line = &chat->line;
    while (line->length && isspace((unsigned char)line->data[line->length - 1]))
        buffer_truncate(line, line->length - 1);
    size_t skipped = strncmp(buffer_string(line), "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
    ud_text text = {buffer_string(line) + skipped, line->length - skipped};

    if (!is_command(text.data)) return !text.length || answer(chat, text, error);
    if (strcmp(text.data, "/exit") == 0 || strcmp(text.data, "/quit") == 0) {
        chat->ended = true;
    } else if (strcmp(text.data, "/reset") == 0) {
        history_clear(&chat->history);
    } else if (strcmp(text.data, "/help") == 0 || strcmp(text.data, "/?") == 0) {
        remark(instructions);
    } else {
        return FAIL(error, UD_ERR_INVALID, "%.100s is not a command; %s", text.data, instructions);
    }
    return true;
}

/* False after Ctrl-C. The signal is let in only during the wait, so it cannot slip by just before. */
static bool await_key(void) {
    sigset_t interrupt, usual;
    sigemptyset(&interrupt);
    sigaddset(&interrupt, SIGINT);
    pthread_sigmask(SIG_BLOCK, &interrupt, &usual);
    fd_set input;
    FD_ZERO(&input);
    FD_SET(STDIN_FILENO, &input);
    if (!interrupted) pselect(STDIN_FILENO + 1, &input, NULL, NULL, NULL, &usual);
    pthread_sigmask(SIG_SETMASK, &usual, NULL);
    return !interrupted;
}

/* Ctrl-C gives an empty line. */
static bool read_line(struct chat *chat, ud_error *error) {
    struct buffer *line = &chat->line;
    buffer_truncate(line, 0);
    interrupted = false;
    if (chat->interactive) fputs("\n> ", stderr);
    int byte = EOF;
    while ((!chat->interactive || await_key()) && (byte = getchar_unlocked()) != EOF && byte != '\n' &&
           line->length <= MAX_LINE_BYTES && !line->failed)
        buffer_append_byte(line, (char)byte);
    const int code = ferror(stdin) ? errno : 0;
    if (interrupted) {
        buffer_truncate(line, 0);
        fputc('\n', stderr);
        remark(instructions);
        return true;
    }
    if (byte == EOF && chat->interactive) fputc('\n', stderr);

    chat->ended = byte == EOF && !code;
    if (code) return FAIL_ERRNO(error, code, "cannot read stdin");
    if (line->failed) return FAIL_MEMORY(error, "the message");
    return line->length <= MAX_LINE_BYTES ||
           FAIL(error, UD_ERR_INVALID, "a line is longer than the limit of %d bytes", MAX_LINE_BYTES);
}

static bool converse(struct chat *chat, const char *reasoning_parser, ud_error *error) {
    chat->tokenizer = engine_tokenizer(chat->engine, error);
    const struct chat_template *template = chat->tokenizer ? engine_chat_template(chat->engine, error) : NULL;
    if (!template) return false;
    chat->thoughts = chat_habits_thoughts(chat_template_habits(template), reasoning_parser);
    if (chat->interactive) {
        /* A write that Ctrl-C finds waiting for a slow terminal must go on. */
        sigaction(SIGINT, &(struct sigaction){.sa_handler = note_interrupt, .sa_flags = SA_RESTART}, NULL);
        setvbuf(stdin, NULL, _IONBF, 0); /* so that await_key sees all that is unread */
        remark(instructions);
    }
    while (!chat->ended) {
        if (!read_line(chat, error)) return false;
        if (handle_line(chat, error)) continue;
        /* A person can try again, but a script's later lines would build on a message that was never sent. */
        if (!chat->interactive || error->status != UD_ERR_INVALID) return false;
        remark(error->message);
    }
    return true;
}

static bool run(const struct invocation *invocation, ud_error *error) {
    const struct chat_options *options = invocation->options;
    ud_engine *engine = engine_open(&invocation->settings, error);
    if (!engine) return false;
    struct chat chat = {.engine = engine,
                        .sampling = &invocation->sampling,
                        .history = {.engine = engine, .system = options->system},
                        .interactive = isatty(STDIN_FILENO)};
    bool conversed = converse(&chat, invocation->settings.reasoning_parser, error);
    history_clear(&chat.history);
    free(chat.prompt.ids);
    buffer_free(&chat.line);
    ud_engine_close(engine);
    return conversed;
}

const struct command chat_command = {
    .name = "chat",
    .summary = "Hold a conversation in the terminal.",
    .usage = "[MODEL] [FLAGS]",
    .flags = flags,
    .flag_count = COUNT_OF(flags),
    .options_size = sizeof(struct chat_options),
    .samples = true,
    .run = run,
};
