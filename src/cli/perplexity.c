/* Scores a text under a model, and compares that with a reference model. */
#include <math.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/file.h"
#include "base/utf8.h"
#include "cli/command.h"
#include "cli/meter.h"
#include "engine/offline/scoring.h"
#include "settings/parallel.h"

enum { MAX_TEXT_BYTES = 256 << 20, MAX_WINDOW = 1 << 24 };

struct perplexity_options {
    char *text_file, *reference, *reference_quantization, *reference_device;
    int64_t window, warm_up, token_limit;
    bool json;
};

#define OPTION(field) FLAG_FIELD(struct perplexity_options, field)

/* clang-format off */
static const struct flag flags[] = {
    {"text-file", "Scoring", FLAG_TEXT, OPTION(text_file), .value_name = "FILE",
     .help = "The text to score. Without it, or with -, stdin is read."},
    {"window", "Scoring", FLAG_INTEGER, OPTION(window), .initial = "512", .min = 2, .max = MAX_WINDOW,
     .help = "Tokens in each of the sequences that the text is cut into."},
    {"warm-up", "Scoring", FLAG_INTEGER, OPTION(warm_up), .initial = "1", .min = 1, .max = MAX_WINDOW,
     .help = "Tokens at the start of each window that are read but not scored."},
    {"token-limit", "Scoring", FLAG_INTEGER, OPTION(token_limit), .min = 1, .max = INT32_MAX,
     .help = "Use only this many tokens from the start of the text."},
    {"reference", "Scoring", FLAG_TEXT, OPTION(reference), .value_name = "MODEL",
     .help = "A second model, with the same vocabulary, to measure the KL divergence from."},
    {"reference-quantization", "Scoring", FLAG_TEXT, OPTION(reference_quantization), .value_name = "SCHEME",
     .help = "As --quantization, for the reference."},
    {"reference-device", "Scoring", FLAG_TEXT, OPTION(reference_device), .value_name = "DEVICE",
     .help = "Where the reference runs, if not beside the model."},
    {"json", "Scoring", FLAG_SWITCH, OPTION(json), .help = "Print one JSON object instead of a table."},
};
/* clang-format on */

static bool check(const struct invocation *invocation, ud_error *error) {
    const struct perplexity_options *options = invocation->options;
    if (!options->text_file && isatty(STDIN_FILENO))
        return FAIL(error, UD_ERR_INVALID, "a text is needed: give --text-file, or pipe one in");
    if (options->warm_up >= options->window)
        return FAIL(error, UD_ERR_INVALID,
                    "--warm-up %d leaves nothing to score in a --window of %d; lower it",
                    (int)options->warm_up, (int)options->window);
    if (!options->reference && (options->reference_quantization || options->reference_device))
        return FAIL(error, UD_ERR_INVALID, "--reference-%s needs --reference, which may name the same model",
                    options->reference_device ? "device" : "quantization");
    return true;
}

/* Editors disagree about the newlines that end a file, so those are not part of its text. */
static bool read_text(const char *path, struct buffer *text, ud_error *error) {
    const bool piped = !path || strcmp(path, "-") == 0;
    const char *source = piped ? "stdin" : path;
    if (!(piped ? stream_read_text(stdin, source, MAX_TEXT_BYTES, text, error)
                : file_read_text(source, MAX_TEXT_BYTES, text, error)))
        return false;
    while (text->length && text->data[text->length - 1] == '\n') buffer_truncate(text, text->length - 1);
    if (!text->length) return FAIL(error, UD_ERR_INVALID, "%s holds no text to score", source);
    return utf8_is_valid(text->data, text->length) ||
           FAIL(error, UD_ERR_INVALID, "%s is not UTF-8 text; save it as UTF-8", source);
}

/* One window at a time needs little of the KV pool, which leaves room for a second model. */
static bool adjust(struct invocation *invocation, ud_error *error) {
    (void)error;
    invocation->settings.max_total_tokens = ((const struct perplexity_options *)invocation->options)->window;
    invocation->settings.max_running_requests = 1;
    return true;
}

/* The reference is spared the flags whose cost is being measured, and those that are about other files. It
 * runs on one rank. These settings only borrow their strings. */
static struct settings reference_settings(const struct invocation *invocation) {
    const struct perplexity_options *options = invocation->options;
    struct settings settings = invocation->settings;
    parallel_turn_off(&settings);
    if (strcmp(options->reference, settings.model_path) != 0) {
        settings.model_path = options->reference;
        settings.tokenizer_path = settings.hub.revision = NULL;
        settings.json_model_override_args = NULL;
        settings.load_format = "auto";
    }
    settings.quantization = options->reference_quantization;
    settings.kv_cache_dtype = "auto";
    if (options->reference_device) settings.device = options->reference_device;
    return settings;
}

static void print_estimate(bool json, const char *key, const char *label, const struct estimate *estimate) {
    if (json)
        printf(", \"%s\": %.9g, \"%s_error\": %.9g", key, estimate->mean, key, estimate_error(estimate));
    else
        printf("%-21s %.5f +/- %.5f nats a token\n", label, estimate->mean, estimate_error(estimate));
}

/* JSON has no infinity. */
static void print_perplexity(bool json, const char *key, const char *label, const struct estimate *loss) {
    printf(json ? ", \"%s\": %.9g" : "%-21s %.4f\n", json ? key : label, exp(fmin(loss->mean, 700)));
}

static void print_scores(const struct text_scores *scores, bool json) {
    printf(json ? "{\"tokens\": %lld" : "tokens                %lld\n", (long long)scores->loss.count);
    print_estimate(json, "loss", "loss", &scores->loss);
    print_perplexity(json, "perplexity", "perplexity", &scores->loss);
    if (scores->divergence.count) {
        print_estimate(json, "reference_loss", "reference loss", &scores->reference_loss);
        print_perplexity(json, "reference_perplexity", "reference perplexity", &scores->reference_loss);
        print_estimate(json, "added_loss", "loss added", &scores->added_loss);
        print_estimate(json, "kl_divergence", "KL divergence", &scores->divergence);
        printf(json ? ", \"top1_agreement\": %.9g" : "top-1 agreement       %.2f%%\n",
               scores->agreement.mean * (json ? 1 : 100));
    }
    if (json) puts("}");
}

static bool score(const struct invocation *invocation, ud_text text, ud_error *error) {
    const struct perplexity_options *options = invocation->options;
    struct settings settings = invocation->settings;
    ud_engine *engine = engine_open(&settings, error), *reference = NULL;
    bool scored = engine != NULL;
    if (scored && options->reference) {
        settings = reference_settings(invocation);
        scored = (reference = engine_open(&settings, error)) || FAIL_IN(error, "the reference");
    }

    struct meter meter = {.logger = settings_logger(&settings), .activity = "scoring", .unit = "tokens"};
    const struct scoring_request request = {text, (int)options->window, (int)options->warm_up,
                                            options->token_limit, &(struct reporter){meter_update, &meter}};
    struct text_scores scores;
    scored = scored && engine_score_text(engine, reference, &request, &scores, error);
    meter_erase(&meter);
    if (scored) print_scores(&scores, options->json);
    ud_engine_close(reference);
    ud_engine_close(engine);
    return scored;
}

static bool run(const struct invocation *invocation, ud_error *error) {
    const struct perplexity_options *options = invocation->options;
    struct buffer text = {0};
    const bool scored = read_text(options->text_file, &text, error) &&
                        score(invocation, (ud_text){text.data, text.length}, error);
    buffer_free(&text);
    return scored;
}

const struct command perplexity_command = {
    .name = "perplexity",
    .summary = "Score a text, and measure the KL divergence from a second model.",
    .usage = "[MODEL] --text-file FILE [--reference MODEL] [FLAGS]",
    .flags = flags,
    .flag_count = COUNT_OF(flags),
    .options_size = sizeof(struct perplexity_options),
    .adjust = adjust,
    .check = check,
    .run = run,
};
