#include "cli/ocr/reader.h"

#include <semaphore.h>
#include <stdlib.h>
#include <string.h>

#include "engine/engine.h"
#include "engine/media.h"

#define USUAL_PROMPT "Convert the document to markdown."
#define ASK_FOR_BOXES "<|grounding|>"

struct slot {
    struct read_page read;
    ud_generation *generation; /* NULL for a page that has failed already */
};

struct page_reader {
    const struct ocr_setup *setup;
    ud_engine *engine;
    struct token_list prompt;
    sem_t ready;
    size_t count, capacity;
    struct slot slots[];
};

static bool write_prompt(struct page_reader *reader, ud_error *error) {
    const struct tokenizer *tokenizer = engine_tokenizer(reader->engine, error);
    const struct chat_template *template = tokenizer ? engine_chat_template(reader->engine, error) : NULL;
    if (!template) return false;
    const char *text = reader->setup->options->prompt;
    if (!text)
        text =
            tokenizer_single_token(tokenizer, ASK_FOR_BOXES) >= 0 ? ASK_FOR_BOXES USUAL_PROMPT : USUAL_PROMPT;

    struct buffer joined = {0};
    media_write_placeholder(reader->engine, MEDIA_IMAGE, &joined);
    buffer_append_string(&joined, text);
    json_t *content = chat_template_takes_parts(template)
                          ? json_pack("[{ss} {ss ss}]", "type", "image", "type", "text", "text", text)
                          : json_string(joined.failed ? NULL : joined.data);
    const struct chat_input input = {.messages = json_pack("[{ss so}]", "role", "user", "content", content),
                                     .add_generation_prompt = true};
    const bool written = input.messages ? engine_encode_chat(reader->engine, &input, &reader->prompt, error)
                                        : FAIL_MEMORY(error, "the prompt");
    json_decref(input.messages);
    buffer_free(&joined);
    return written;
}

struct page_reader *page_reader_new(const struct ocr_setup *setup, ud_error *error) {
    const size_t capacity = setup->options->batch_size;
    struct page_reader *reader =
        allocate_zeroed(1, sizeof *reader + capacity * sizeof(struct slot), "pages", error);
    if (!reader) return NULL;
    reader->setup = setup;
    reader->capacity = capacity;
    sem_init(&reader->ready, 0, 0);
    if ((reader->engine = engine_open(setup->settings, error)) &&
        (media_is_taken(reader->engine) ||
         FAIL(error, UD_ERR_UNSUPPORTED, "%s takes only text; give --model-path a model that reads images",
              setup->settings->model_path)) &&
        write_prompt(reader, error))
        return reader;
    page_reader_free(reader);
    return NULL;
}

void page_reader_free(struct page_reader *reader) {
    if (!reader) return;
    for (size_t i = 0; i < reader->count; i++) {
        ud_generation_free(reader->slots[i].generation);
        json_decref(reader->slots[i].read.page);
    }
    ud_engine_close(reader->engine);
    sem_destroy(&reader->ready);
    free(reader->prompt.ids);
    free(reader);
}

bool page_reader_is_full(const struct page_reader *reader) {
    return reader->count == reader->capacity;
}

bool page_reader_is_empty(const struct page_reader *reader) {
    return reader->count == 0;
}

/* Takes the reference to the value. Without memory the page is dropped. */
static void note(struct read_page *read, const char *key, json_t *value) {
    if (json_object_set_new(read->page, key, value) == 0) return;
    json_decref(read->page);
    read->page = NULL;
}

static void wake(void *ready) {
    sem_post(ready);
}

static ud_generation *submit(struct page_reader *reader, const struct image *image, ud_error *error) {
    ud_media *media = ud_media_new(reader->engine, error);
    ud_request request = UD_REQUEST_INIT;
    request.prompt = reader->prompt.ids;
    request.prompt_length = reader->prompt.count;
    request.media = media;
    request.max_new_tokens = (int32_t)reader->setup->options->max_new_tokens;
    request.temperature = 0;
    request.skip_special_tokens = false;
    request.stream_interval = INT32_MAX;
    request.on_ready = wake;
    request.context = &reader->ready;
    ud_generation *generation = media && media_add_pixels(media, image, NULL, error)
                                    ? ud_generate(reader->engine, &request, error)
                                    : NULL;
    ud_media_free(media);
    return generation;
}

void page_reader_start(struct page_reader *reader, struct document *document, int number) {
    struct slot *slot = &reader->slots[reader->count++];
    *slot = (struct slot){{document, number, json_pack("{si}", "page", number)}, NULL};
    struct image image = {0};
    ud_error error;
    if (document_render(document, number, &image, &error)) {
        note(&slot->read, "width", json_integer(image.width));
        note(&slot->read, "height", json_integer(image.height));
        if (error.status != UD_OK) note(&slot->read, "warning", json_string(error.message));
        slot->generation = submit(reader, &image, &error);
    }
    if (!slot->generation) note(&slot->read, "error", json_string(error.message));
    image_free(&image);
}

/* A generation has one output, at its end. */
static bool collect(struct slot *slot) {
    const ud_output *output = ud_generation_next(slot->generation, 0);
    if (!output) return false;
    if (output->finish != UD_FINISH_ERROR)
        note(&slot->read, "text",
             json_stringn(output->text.length ? output->text.data : "", output->text.length));
    if (output->finish == UD_FINISH_ERROR)
        note(&slot->read, "error", json_string(output->error->message));
    else if (output->finish != UD_FINISH_STOP_TOKEN)
        note(
            &slot->read, "error",
            json_sprintf("the text had not ended after %zu tokens; the model may be in a loop, which a lower "
                         "--no-repeat-ngram-size or another --image-mode can break",
                         output->completion_tokens));
    ud_generation_free(slot->generation);
    return true;
}

struct read_page page_reader_next(struct page_reader *reader) {
    for (;; sem_wait(&reader->ready))
        for (struct slot *slot = reader->slots; slot < reader->slots + reader->count; slot++) {
            if (slot->generation && !collect(slot)) continue;
            const struct read_page read = slot->read;
            memmove(slot, slot + 1, (reader->slots + --reader->count - slot) * sizeof *slot);
            return read;
        }
}
