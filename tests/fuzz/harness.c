/* Picks a target, and gives it a folder and a model. */
#include <dirent.h>
#include <fcntl.h>
#include <stdio.h>
#include <unistd.h>

#include "base/file.h"
#include "base/utf8.h"
#include "fuzz/fuzz.h"
#include "text/tokenizer.h"

static const struct {
    const char *name;
    fuzz_target *run;
} targets[] = {
    {"config", fuzz_config},       {"flags", fuzz_flags},     {"gguf", fuzz_gguf},
    {"grammar", fuzz_grammar},     {"jinja", fuzz_jinja},     {"pickle", fuzz_pickle},
    {"reply", fuzz_reply},         {"request", fuzz_request}, {"safetensors", fuzz_safetensors},
    {"tokenizer", fuzz_tokenizer},
};

static fuzz_target *chosen;
static const char *model;
static struct tokenizer *tokenizer;
static char *folder;
static bool has_files;

void check_failed(const char *file, int line, const char *property) {
    fprintf(stderr, "%s:%d: this does not hold: %s\n", file, line, property);
    abort();
}

void check_refusal(const ud_error *error) {
    const bool blames_input = error->status >= UD_ERR_INVALID && error->status <= UD_ERR_CORRUPT;
    if (!blames_input) fprintf(stderr, "status %d: %s\n", error->status, error->message);
    CHECK(blames_input);
    CHECK(error->message[0] && !strchr(error->message, '\n'));
    CHECK(utf8_is_valid(error->message, strlen(error->message)));
}

/* ---- Files ---- */

const char *scratch_folder(void) {
    return folder;
}

void scratch_write(const char *name, ud_text contents) {
    char *path = path_join(folder, name);
    const int file = path ? open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600) : -1;
    CHECK(file >= 0 && write(file, contents.data, contents.length) == (ssize_t)contents.length);
    close(file);
    free(path);
    has_files = true;
}

void scratch_write_parts(const struct input *input, const char *const *names) {
    for (; *names; names++)
        if (input_part(input, *names).data) scratch_write(*names, input_part(input, *names));
}

static void scratch_empty(void) {
    DIR *listing = opendir(folder);
    CHECK(listing);
    for (const struct dirent *entry; (entry = readdir(listing));)
        if (entry->d_name[0] != '.') CHECK(unlinkat(dirfd(listing), entry->d_name, 0) == 0);
    closedir(listing);
    has_files = false;
}

static void scratch_remove(void) {
    rmdir(folder);
}

/* ---- Running ---- */

const char *harness_option(char **arguments, const char *name) {
    for (; *arguments; arguments++)
        if (strncmp(*arguments, name, strlen(name)) == 0 && (*arguments)[strlen(name)] == '=')
            return *arguments + strlen(name) + 1;
    fprintf(stderr, "%s=VALUE is required; see tests/fuzz/README.md\n", name);
    exit(2);
}

void harness_start(char **arguments) {
    for (size_t i = 0; i < COUNT_OF(targets); i++)
        if (strcmp(targets[i].name, harness_option(arguments, "--target")) == 0) chosen = targets[i].run;
    CHECK(chosen);
    model = harness_option(arguments, "--model");
    const char *parent = getenv("TMPDIR");
    folder = path_join(parent ? parent : P_tmpdir, "updraft-fuzz-XXXXXX");
    CHECK(folder && mkdtemp(folder) && atexit(scratch_remove) == 0);
}

const char *harness_model(void) {
    return model;
}

const struct tokenizer *harness_tokenizer(void) {
    ud_error error;
    CHECK(tokenizer || (tokenizer = tokenizer_load(model, &error)));
    return tokenizer;
}

bool harness_run(const uint8_t *bytes, size_t size, ud_error *error) {
    struct input input;
    input_split(&input, bytes, size);
    *error = (ud_error){0};
    const bool accepted = chosen(&input, error);
    input_free(&input);
    if (has_files) scratch_empty();
    return accepted;
}
