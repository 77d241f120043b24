#include "cli/reply.h"

#include <errno.h>
#include <unistd.h>

#include "base/utf8.h"

enum { INTERRUPT_POLL_MS = 50 };

bool stdout_flush(ud_error *error) {
    return (fflush(stdout) == 0 && !ferror(stdout)) || FAIL_ERRNO(error, errno, "cannot write to stdout");
}

void reply_print(FILE *file, ud_text text) {
    if (!text.length) return;
    if (!isatty(fileno(file))) {
        fwrite(text.data, 1, text.length, file);
        return;
    }
    for (size_t at = 0, length; at < text.length; at += length) {
        int32_t code;
        length = utf8_decode(text.data + at, text.length - at, &code);
        if (code == '\n' || code == '\t' || (code >= ' ' && code < 0x7F) || code >= 0xA0)
            fwrite(text.data + at, 1, length, file);
        else if (code != '\r')
            fputs(UTF8_REPLACEMENT, file);
    }
}

static bool take_output(const ud_output *output, struct reply *reply, ud_error *error) {
    reply->finish = output->finish;
    reply->token_count = output->completion_tokens;
    ud_text text = output->text;
    if (reply->filter && !reply->filter(reply->context, &text, output->finish != UD_FINISH_NONE, error))
        return false;
    if (text.length) buffer_append(&reply->text, text.data, text.length);
    reply_print(stdout, text);
    if (!stdout_flush(error)) return false;
    if (reply->text.failed) return FAIL_MEMORY(error, "the reply");
    if (output->finish == UD_FINISH_ERROR) *error = *output->error;
    return output->finish != UD_FINISH_ERROR;
}

bool reply_stream(ud_generation *generation, const volatile sig_atomic_t *interrupted, struct reply *reply,
                  ud_error *error) {
    bool streamed = true;
    while (streamed && !ud_generation_done(generation)) {
        if (interrupted && *interrupted) {
            reply->finish = UD_FINISH_ABORT;
            break;
        }
        const ud_output *output = ud_generation_next(generation, interrupted ? INTERRUPT_POLL_MS : UD_WAIT);
        if (output) streamed = take_output(output, reply, error);
    }
    ud_generation_free(generation);
    return streamed;
}
