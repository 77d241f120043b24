#include "server/attachments.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "server/bounds.h"
#include "server/fields.h"
#include "server/source.h"

static const char *const data_fields[MEDIA_KINDS] = {"image_data", "video_data"};

/* A part has its source under the name of its type. */
static const struct {
    const char *type;
    enum media_kind kind;
} part_types[] = {
    {"image_url", MEDIA_IMAGE}, {"image", MEDIA_IMAGE}, {"video_url", MEDIA_VIDEO}, {"video", MEDIA_VIDEO}};

enum media_kind attachments_kind_of(const json_t *part) {
    for (size_t i = 0; i < COUNT_OF(part_types); i++)
        if (field_equals(field_get(part, "type"), part_types[i].type)) return part_types[i].kind;
    return MEDIA_KINDS;
}

bool attachments_present(const json_t *body) {
    const json_t *messages = field_get(body, "messages");
    for (size_t i = 0; i < json_array_size(messages); i++) {
        const json_t *parts = field_get(json_array_get(messages, i), "content");
        for (size_t j = 0; j < json_array_size(parts); j++)
            if (attachments_kind_of(json_array_get(parts, j)) != MEDIA_KINDS) return true;
    }
    return !field_is_empty(field_get(body, data_fields[MEDIA_IMAGE])) ||
           !field_is_empty(field_get(body, data_fields[MEDIA_VIDEO]));
}

/* ---- One image or video ---- */

/* A source is a string, or an object that has it as its url. */
static bool find_source(const json_t *value, ud_text *source) {
    const json_t *text = json_is_object(value) ? field_get(value, "url") : value;
    *source = (ud_text){json_string_value(text), json_string_length(text)};
    return source->data;
}

static bool read_source(struct attachments *attachments, const json_t *value, struct buffer *file,
                        ud_error *error) {
    ud_text source;
    if (*attachments->download.abandoned) return FAIL(error, UD_ERR_INVALID, "the client has gone");
    if (!find_source(value, &source))
        return FAIL_FIELD("it", "a string, or an object with a url", value, error);
    return source_read(&attachments->download, source, file, error);
}

static bool add_image(struct attachments *attachments, const json_t *value, const ud_image_options *options,
                      ud_error *error) {
    struct buffer file = {0};
    const bool added =
        read_source(attachments, value, &file, error) &&
        ud_media_add_image(attachments->media, (ud_file){file.data, file.length}, options, error);
    buffer_free(&file);
    return added;
}

struct frames {
    ud_file *files; /* owned */
    size_t count, capacity, bytes;
};

/* Takes over the buffer, whether or not it was `read`. */
static bool keep_frame(struct frames *frames, struct buffer *file, bool read, ud_error *error) {
    frames->bytes += file->length;
    if (!read)
        error_prefix(error, "frame %zu", frames->count);
    else if (frames->count == MAX_VIDEO_FRAMES || frames->bytes > MAX_VIDEO_BYTES)
        read = FAIL(error, UD_ERR_INVALID, "a video may have at most %d frames and %d bytes",
                    MAX_VIDEO_FRAMES, MAX_VIDEO_BYTES);
    else if (!ARRAY_RESERVE(frames->files, frames->capacity, frames->count + 1))
        read = FAIL_MEMORY(error, "a video");
    if (read)
        frames->files[frames->count++] = (ud_file){file->data, file->length};
    else
        buffer_free(file);
    return read;
}

/* vLLM's form: data:video/jpeg;base64, and then the frames with commas between. */
static bool is_frame_uri(const json_t *value) {
    ud_text source;
    return find_source(value, &source) && source_begins_with(source, "data:video/jpeg;");
}

static bool split_frames(ud_text rest, struct frames *frames, ud_error *error) {
    for (const char *comma = rest.data; comma;) {
        comma = memchr(rest.data, ',', rest.length);
        const size_t length = comma ? (size_t)(comma - rest.data) : rest.length;
        struct buffer file = {0};
        if (!keep_frame(frames, &file, source_read_base64((ud_text){rest.data, length}, &file, error), error))
            return false;
        if (comma) rest = (ud_text){comma + 1, rest.length - length - 1};
    }
    return true;
}

static bool read_frames(struct attachments *attachments, const json_t *video, struct frames *frames,
                        ud_error *error) {
    const json_t *list = json_is_object(video) ? field_get(video, "frames") : video;
    ud_text uri, payload;
    if (is_frame_uri(video) && find_source(video, &uri))
        return source_payload(uri, &payload, error) && split_frames(payload, frames, error);
    if (!json_is_array(list))
        return FAIL(error, UD_ERR_UNSUPPORTED,
                    "Updraft does not decode video files; give the video as a list of its frames");
    for (size_t i = 0; i < json_array_size(list); i++) {
        struct buffer file = {0};
        if (!keep_frame(frames, &file, read_source(attachments, json_array_get(list, i), &file, error),
                        error))
            return false;
    }
    return true;
}

static bool read_fps(const json_t *holder, ud_image_options *options, ud_error *error) {
    const json_t *fps = field_get(holder, "fps");
    return !fps || (options->fps = json_number_value(fps)) > 0 ||
           FAIL_FIELD("fps", "a number above 0", fps, error);
}

static bool add_video(struct attachments *attachments, const json_t *video, ud_image_options *options,
                      ud_error *error) {
    struct frames frames = {0};
    const bool added = read_fps(video, options, error) && read_frames(attachments, video, &frames, error) &&
                       ud_media_add_video(attachments->media, frames.files, frames.count, options, error);
    for (size_t i = 0; i < frames.count; i++) ud_free(frames.files[i].data);
    free(frames.files);
    return added;
}

/* The engine bounds one prompt's media, and this a batch's. */
static bool check_cost(const struct attachments *attachments, ud_error *error) {
    const struct media_cost own = media_cost(attachments->media), spent = attachments->spent;
    return spent.tokens == 0 ||
           (spent.pixels + own.pixels <= MAX_MEDIA_PIXELS &&
            spent.tokens + own.tokens <= MAX_BATCH_IMAGE_TOKENS) ||
           FAIL(error, UD_ERR_INVALID,
                "the batch's images come to more than %lld pixels or %d tokens; split it",
                (long long)MAX_MEDIA_PIXELS, MAX_BATCH_IMAGE_TOKENS);
}

/* `part` is the message's part that holds the value, or NULL. */
static bool add(struct attachments *attachments, const json_t *body, enum media_kind kind,
                const json_t *value, const json_t *part, const char *name, ud_error *error) {
    ud_image_options options;
    if (!image_options_from_json(&options, field_get(body, "images_config"), error))
        return FAIL_IN(error, "images_config");
    const bool added =
        (attachments->media || (attachments->media = ud_media_new(attachments->engine, error))) &&
        (kind == MEDIA_IMAGE
             ? add_image(attachments, value, &options, error)
             : read_fps(part, &options, error) && add_video(attachments, value, &options, error)) &&
        check_cost(attachments, error);
    return added || FAIL_IN(error, "%s", name);
}

bool attachments_add_part(struct attachments *attachments, const json_t *body, const json_t *part,
                          const char *name, ud_error *error) {
    const char *type = json_string_value(field_get(part, "type"));
    char path[96];
    snprintf(path, sizeof path, "%s.%s", name, type);
    return add(attachments, body, attachments_kind_of(part), field_get(part, type), part, path, error);
}

/* ---- /generate ---- */

/* A list of plain sources is one video's frames. */
static bool is_one_item(enum media_kind kind, const json_t *value) {
    const json_t *first = json_array_get(value, 0);
    ud_text source;
    return !json_is_array(value) ||
           (kind == MEDIA_VIDEO && find_source(first, &source) && !is_frame_uri(first));
}

static bool add_all(struct attachments *attachments, const json_t *body, enum media_kind kind,
                    const json_t *value, ud_error *error) {
    if (field_is_empty(value)) return true;
    if (is_one_item(kind, value)) return add(attachments, body, kind, value, NULL, data_fields[kind], error);
    for (size_t i = 0; i < json_array_size(value); i++) {
        char name[48];
        snprintf(name, sizeof name, "%s[%zu]", data_fields[kind], i);
        if (!add(attachments, body, kind, json_array_get(value, i), NULL, name, error)) return false;
    }
    return true;
}

bool attachments_pick(struct attachments *attachments, const json_t *body, const struct batch *batch,
                      size_t index, ud_error *error) {
    json_t *values[MEDIA_KINDS];
    bool any_own = false;
    for (int kind = 0; kind < MEDIA_KINDS; kind++) {
        values[kind] = field_get(body, data_fields[kind]);
        const bool own = batch->is_list && json_array_size(values[kind]) && !is_one_item(kind, values[kind]);
        if (!batch_pick(batch, index, data_fields[kind], &values[kind], own, error)) return false;
        any_own |= own;
    }
    if (index > 0 && !any_own) return true;
    attachments_end_prompt(attachments);
    return add_all(attachments, body, MEDIA_IMAGE, values[MEDIA_IMAGE], error) &&
           add_all(attachments, body, MEDIA_VIDEO, values[MEDIA_VIDEO], error);
}

void attachments_end_prompt(struct attachments *attachments) {
    if (!attachments->media) return;
    const struct media_cost cost = media_cost(attachments->media);
    attachments->spent.pixels += cost.pixels;
    attachments->spent.tokens += cost.tokens;
    attachments->spent.bytes += cost.bytes;
    ud_media_free(attachments->media);
    attachments->media = NULL;
}

bool attachments_expand(const ud_media *media, struct token_list *tokens, ud_error *error) {
    if (!media) return true;
    struct expanded_prompt prompt;
    const bool expanded = media_expand(media, tokens->ids, tokens->count, &prompt, error);
    if (expanded) {
        free(tokens->ids);
        *tokens = prompt.tokens;
        prompt.tokens = (struct token_list){0};
    }
    expanded_prompt_free(&prompt);
    return expanded;
}
