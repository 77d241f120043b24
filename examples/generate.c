/* Continues a prompt, and prints the text as it comes.
 *
 *     cc generate.c $(pkg-config --cflags --libs updraft) -o generate
 *     ./generate HuggingFaceTB/SmolLM2-135M-Instruct "The capital of France is" */
#include <stdio.h>
#include <string.h>

#include <updraft/updraft.h>

extern char **environ; // NOLINT(readability-redundant-declaration): only _GNU_SOURCE declares it

static ud_engine *open_engine(const char *model, ud_error *error) {
    ud_options *options = ud_options_new();
    if (!options) {
        *error = (ud_error){UD_ERR_MEMORY, "out of memory"};
        return NULL;
    }
    bool ready = ud_options_set(options, "model-path", model, error) &&
                 ud_options_set(options, "log-level", "warning", error) &&
                 ud_options_read_environment(options, environ, error);
    ud_engine *engine = ready ? ud_engine_open(options, error) : NULL;
    ud_options_free(options);
    return engine;
}

static bool print_continuation(ud_engine *engine, const char *prompt, ud_error *error) {
    ud_request request = UD_REQUEST_INIT;
    request.max_new_tokens = 32;
    request.temperature = 0;
    request.prompt = ud_tokenize(engine, prompt, strlen(prompt), true, &request.prompt_length, error);
    ud_generation *generation = request.prompt ? ud_generate(engine, &request, error) : NULL;
    ud_free(request.prompt);
    if (!generation) return false;

    bool failed = false;
    for (const ud_output *output; (output = ud_generation_next(generation, UD_WAIT));) {
        fwrite(output->text.data, 1, output->text.length, stdout);
        fflush(stdout);
        failed = output->finish == UD_FINISH_ERROR;
        if (failed) *error = *output->error;
    }
    putchar('\n');
    ud_generation_free(generation);
    return !failed;
}

int main(int argc, char **argv) {
    if (argc != 3) {
        fprintf(stderr, "usage: generate MODEL PROMPT\n");
        return 2;
    }
    ud_error error;
    ud_engine *engine = open_engine(argv[1], &error);
    bool printed = engine && print_continuation(engine, argv[2], &error);
    if (!printed) fprintf(stderr, "%s\n", error.message);
    ud_engine_close(engine);
    return !printed;
}
