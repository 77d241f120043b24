/* Uses the public interface as a careful program would: a step that fails is reported on stderr and tried
 * once more. So stdout is the same whichever single call fails.
 *
 *     library_user [OPTION VALUE]... -- [text|chat|image|json_schema|regex|ebnf|structural_tag VALUE]...
 *
 * IMAGE_PROMPT is the text that goes with an image. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/buffer.h"
#include "base/file.h"

struct step {
    ud_engine *engine;
    char **words;
    FILE *out;
};

static bool open_engine(struct step *step, ud_error *error) {
    ud_options *options = ud_options_new();
    bool set = options ? ud_options_read_environment(options, environ, error) : FAIL_MEMORY(error, "options");
    for (char **word = step->words; set && strcmp(*word, "--") != 0; word += 2)
        set = ud_options_set(options, word[0], word[1], error);
    step->engine = set ? ud_engine_open(options, error) : NULL;
    ud_options_free(options);
    return step->engine;
}

static bool describe(struct step *step, ud_error *error) {
    char *description = ud_engine_describe(step->engine, error);
    ud_free(description);
    return description;
}

static bool add_image(ud_media *media, const char *path, ud_error *error) {
    FILE *file = fopen(path, "rbe");
    if (!file) return FAIL(error, UD_ERR_IO, "cannot open %s: Input/output error", path);
    struct buffer bytes = {0};
    const bool added = stream_read_bytes(file, path, SIZE_MAX, &bytes, error) &&
                       ud_media_add_image(media, (ud_file){bytes.data, bytes.length}, NULL, error);
    buffer_free(&bytes);
    fclose(file);
    return added;
}

static void print_scores(FILE *out, const ud_scores *scores) {
    for (size_t i = 0; scores && i < scores->count; i++)
        fprintf(out, " %d:%a/%d", scores->tokens[i], scores->logprobs[i],
                scores->top_tokens[i * scores->top_count]);
}

/* Samples may end in any order, so this prints the last. */
static bool generate(const struct step *step, const ud_request *request, ud_error *error) {
    ud_generation *generation = ud_generate(step->engine, request, error);
    bool served = generation;
    for (const ud_output *output; generation && (output = ud_generation_next(generation, UD_WAIT));) {
        if (output->finish == UD_FINISH_ERROR) {
            *error = *output->error;
            served = false;
        } else if (output->sample == request->n - 1) {
            fprintf(step->out, "%d %.*s", output->finish, (int)output->text.length, output->text.data);
            print_scores(step->out, output->prompt_scores);
            print_scores(step->out, output->scores);
        }
    }
    ud_generation_free(generation);
    return served;
}

static bool ask(struct step *step, ud_error *error) {
    static const ud_text stop = {"never said", 10}, stop_regex = {"q{9}[0-9]+", 10};
    static const ud_logit_bias bias = {'e', 1};
    const char *kind = step->words[0], *prompt = "Où est le café ? Où est le";
    const ud_text value = {step->words[1], strlen(step->words[1])};
    ud_request request = UD_REQUEST_INIT;
    request.max_new_tokens = 6;
    request.has_sampling_seed = request.return_logprob = true;
    request.top_logprobs_num = 2;
    request.stream_interval = INT32_MAX;

    ud_media *media = NULL;
    bool ready = true;
    if (strcmp(kind, "text") == 0) {
        prompt = value.data;
        request.n = 2;
        request.logprob_start_len = 0;
        request.repetition_penalty = 1.1f;
        request.no_repeat_ngram_size = 3;
        request.stop = &stop, request.stop_regex = &stop_regex, request.logit_bias = &bias;
        request.stop_count = request.stop_regex_count = request.logit_bias_count = 1;
    } else if (strcmp(kind, "image") == 0) {
        prompt = getenv("IMAGE_PROMPT");
        request.media = media = ud_media_new(step->engine, error);
        ready = media && add_image(media, value.data, error);
    } else if (strcmp(kind, "chat") != 0) {
        *(strcmp(kind, "json_schema") == 0 ? &request.json_schema
          : strcmp(kind, "regex") == 0     ? &request.regex
          : strcmp(kind, "ebnf") == 0      ? &request.ebnf
                                           : &request.structural_tag) = value;
    }
    if (ready && prompt)
        request.prompt =
            strcmp(kind, "chat") == 0
                ? ud_tokenize_chat(step->engine, value.data, value.length, &request.prompt_length, error)
                : ud_tokenize(step->engine, prompt, strlen(prompt), true, &request.prompt_length, error);
    size_t length;
    char *text = request.prompt ? ud_detokenize(step->engine, request.prompt, request.prompt_length, false,
                                                &length, error)
                                : NULL;
    if (text) fputs(text, step->out);
    const bool served = text && generate(step, &request, error);
    ud_free(text);
    ud_free(request.prompt);
    ud_media_free(media);
    return served;
}

static bool try_twice(bool (*take)(struct step *, ud_error *), struct step *step) {
    for (int attempt = 0; attempt < 2; attempt++) {
        static char printed[1 << 16];
        ud_error error = {0};
        if (!(step->out = fmemopen(printed, sizeof printed, "w"))) abort();
        const bool taken = take(step, &error);
        fwrite(printed, 1, taken ? (size_t)(fflush(step->out), ftell(step->out)) : 0, stdout);
        fclose(step->out);
        if (taken) return putchar('\n') != EOF;
        fprintf(stderr, "failed with %d: %s\n", error.status, error.message);
    }
    return false;
}

int main(int argc, char **argv) {
    struct step step = {.words = argv + (argc > 0)};
    bool ok = try_twice(open_engine, &step) && try_twice(describe, &step);
    while (strcmp(*step.words++, "--") != 0) continue;
    for (; ok && *step.words; step.words += 2) ok = try_twice(ask, &step);
    ud_engine_close(step.engine);
    return ok ? EXIT_SUCCESS : EXIT_FAILURE;
}
