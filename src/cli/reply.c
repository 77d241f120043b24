#include "cli/reply.h"

#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#include "base/utf8.h"

enum { INTERRUPT_POLL_MS = 50 };

bool stdout_flush(ud_error *error) {
    return (fflush(stdout) == 0 && !ferror(stdout)) || FAIL_ERRNO(error, errno, "cannot write to stdout");
}

static void print_for_terminal(ud_text text) {
    for (size_t at = 0, length; at < text.length; at += length) {
        int32_t code;
        length = utf8_decode(text.data + at, text.length - at, &code);
        if (code == '\n' || code == '\t' || (code >= ' ' && code < 0x7F) || code >= 0xA0)
            fwrite(text.data + at, 1, length, stdout);
        else if (code != '\r')
            fputs(UTF8_REPLACEMENT, stdout);
    }
}

static bool take_output(const ud_output *output, bool terminal, struct reply *reply, ud_error *error) {
    reply->finish = output->finish;
    reply->token_count = output->completion_tokens;
    if (output->text.length) {
        buffer_append(&reply->text, output->text.data, output->text.length);
        if (terminal)
            print_for_terminal(output->text);
        else
            fwrite(output->text.data, 1, output->text.length, stdout);
    }
    if (!stdout_flush(error)) return false;
    if (reply->text.failed) return FAIL_MEMORY(error, "the reply");
    if (output->finish == UD_FINISH_ERROR) *error = *output->error;
    return output->finish != UD_FINISH_ERROR;
}

bool reply_stream(ud_generation *generation, const volatile sig_atomic_t *interrupted, struct reply *reply,
                  ud_error *error) {
    bool terminal = isatty(STDOUT_FILENO), streamed = true;
    while (streamed && !ud_generation_done(generation)) {
        if (interrupted && *interrupted) {
            reply->finish = UD_FINISH_ABORT;
            break;
        }
        const ud_output *output = ud_generation_next(generation, interrupted ? INTERRUPT_POLL_MS : UD_WAIT);
        if (output) streamed = take_output(output, terminal, reply, error);
    }
    ud_generation_free(generation);
    return streamed;
}
