/* From files to pictures. Whatever a file's header can tell is checked before it is decoded, and only the
 * resized pixels are kept. */
#include <openssl/evp.h>
#include <stdlib.h>

#include "engine/internal.h"
#include "engine/media/internal.h"
#include "image/decode.h"

/* What Qwen's own tools take a list of frames to have been sampled at. */
static const double USUAL_FPS = 2;

bool media_is_taken(const ud_engine *engine) {
    return engine->config.vision.kind != VISION_NONE;
}

ud_media *ud_media_new(const ud_engine *engine, ud_error *error) {
    if (!media_is_taken(engine)) {
        error_set(error, UD_ERR_UNSUPPORTED, "the model, a %s, takes only text", engine->config.architecture);
        return NULL;
    }
    ud_media *media = allocate_zeroed(1, sizeof *media, "images", error);
    if (media) media->engine = engine;
    return media;
}

void shared_picture_release(struct shared_picture *shared) {
    if (atomic_fetch_sub(&shared->references, 1) > 1) return;
    picture_free(shared->picture);
    free(shared);
}

static void drop_pieces(struct media_list *list, size_t kept) {
    while (list->count > kept) shared_picture_release(list->pieces[--list->count].shared);
}

void ud_media_free(ud_media *media) {
    for (int kind = 0; media && kind < MEDIA_KINDS; kind++) {
        drop_pieces(&media->lists[kind], 0);
        free(media->lists[kind].pieces);
    }
    free(media);
}

struct media_cost media_cost(const ud_media *media) {
    return (struct media_cost){
        media->pixels, media->lists[MEDIA_IMAGE].tokens + media->lists[MEDIA_VIDEO].tokens, media->bytes};
}

bool media_belongs_to(const ud_media *media, const struct request_defaults *defaults) {
    return &media->engine->defaults == defaults;
}

static bool set_digest(struct shared_picture *shared, ud_error *error) {
    const struct picture *picture = shared->picture;
    EVP_MD_CTX *hash = EVP_MD_CTX_new();
    const bool hashed = hash && EVP_DigestInit_ex(hash, EVP_sha256(), NULL) &&
                        EVP_DigestUpdate(hash, &picture->plan, sizeof picture->plan) &&
                        EVP_DigestUpdate(hash, picture->pixels, picture->bytes) &&
                        EVP_DigestFinal_ex(hash, shared->digest, NULL);
    EVP_MD_CTX_free(hash);
    return hashed || FAIL_MEMORY(error, "an image's digest");
}

/* An image or a video that is being added. */
struct addition {
    ud_media *media;
    enum media_kind kind;
    ud_image_options options;
    struct picture_plan plan;
    struct media_cost cost;
};

static bool plan_addition(struct addition *addition, const ud_image_options *given, int width, int height,
                          int frames, ud_error *error) {
    const ud_engine *engine = addition->media->engine;
    const struct request_defaults *defaults = &engine->defaults;
    const enum media_kind kind = addition->kind;
    if (addition->media->lists[kind].items >= defaults->most[kind])
        return FAIL(error, UD_ERR_INVALID, "a prompt may have at most %zu %s%s (--limit-mm-data-per-request)",
                    defaults->most[kind], media_kind_names[kind], defaults->most[kind] == 1 ? "" : "s");
    if (!image_options_resolve(&addition->options, given, &defaults->options[kind], error) ||
        !image_options_plan(&addition->options, defaults->vision, width, height,
                            kind == MEDIA_VIDEO ? frames : 0, &addition->plan, error))
        return false;

    const struct media_cost before = media_cost(addition->media);
    addition->cost = (struct media_cost){.pixels = (int64_t)width * height * frames,
                                         .tokens = (int64_t)addition->plan.token_count *
                                                   DIV_UP(frames, MAX(defaults->vision->frames, 1))};
    if (before.tokens + addition->cost.tokens > engine->info.max_prompt_tokens)
        return FAIL(
            error, UD_ERR_INVALID,
            "the prompt's images come to %lld tokens, but a prompt may have at most %d; send fewer, or "
            "ask for less detail",
            (long long)(before.tokens + addition->cost.tokens), engine->info.max_prompt_tokens);
    return before.pixels + addition->cost.pixels <= MAX_MEDIA_PIXELS ||
           FAIL(error, UD_ERR_INVALID, "the prompt's images come to more than %lld pixels; scale them down",
                (long long)MAX_MEDIA_PIXELS);
}

static bool add_piece(struct addition *addition, const struct image *frames, int count,
                      struct media_piece piece, ud_error *error) {
    struct media_list *list = &addition->media->lists[addition->kind];
    if (!ARRAY_RESERVE(list->pieces, list->capacity, list->count + 1)) return FAIL_MEMORY(error, "an image");
    if (!(piece.shared = allocate_zeroed(1, sizeof *piece.shared, "an image", error))) return false;
    atomic_init(&piece.shared->references, 1);
    piece.shared->picture =
        picture_new(addition->media->engine->defaults.vision, &addition->plan, frames, count, error);
    if (!piece.shared->picture || !set_digest(piece.shared, error)) {
        shared_picture_release(piece.shared);
        return false;
    }
    list->pieces[list->count++] = piece;
    addition->cost.bytes += (int64_t)piece.shared->picture->bytes;
    return true;
}

static bool finish_addition(const struct addition *addition) {
    addition->media->lists[addition->kind].items++;
    addition->media->lists[addition->kind].tokens += addition->cost.tokens;
    addition->media->pixels += addition->cost.pixels;
    addition->media->bytes += addition->cost.bytes;
    return true;
}

bool media_add_pixels(ud_media *media, const struct image *image, const ud_image_options *options,
                      ud_error *error) {
    struct addition addition = {.media = media, .kind = MEDIA_IMAGE};
    return plan_addition(&addition, options, image->width, image->height, 1, error) &&
           add_piece(&addition, image, 1, (struct media_piece){0}, error) && finish_addition(&addition);
}

static bool open_file(const ud_media *media, ud_file bytes, struct image_file *file, ud_error *error) {
    return image_file_open(file, (ud_text){bytes.data, bytes.size}, media->engine->defaults.max_image_pixels,
                           error);
}

bool ud_media_add_image(ud_media *media, ud_file file, const ud_image_options *options, ud_error *error) {
    struct addition addition = {.media = media, .kind = MEDIA_IMAGE};
    struct image_file opened;
    struct image image = {0};
    const bool added = open_file(media, file, &opened, error) &&
                       plan_addition(&addition, options, opened.width, opened.height, 1, error) &&
                       image_file_decode(&opened, &image, error) &&
                       add_piece(&addition, &image, 1, (struct media_piece){0}, error);
    image_free(&image);
    return added && finish_addition(&addition);
}

static bool decode_frame(const ud_media *media, const ud_file *frames, int index,
                         const struct image_file *first, struct image *image, ud_error *error) {
    struct image_file file;
    const bool decoded = open_file(media, frames[index], &file, error) &&
                         ((file.width == first->width && file.height == first->height) ||
                          FAIL(error, UD_ERR_INVALID, "it is %dx%d, but must be %dx%d like the first",
                               file.width, file.height, first->width, first->height)) &&
                         image_file_decode(&file, image, error);
    return decoded || FAIL_IN(error, "frame %d", index);
}

static bool add_frames(struct addition *addition, const ud_file *frames, int count,
                       const struct image_file *first, ud_error *error) {
    const int step = addition->media->engine->defaults.vision->frames;
    const double fps = addition->options.fps != 0 ? addition->options.fps : USUAL_FPS;
    bool added = true;
    for (int start = 0; added && start < count; start += step) {
        const int end = MIN(start + step, count);
        const struct media_piece piece = {.goes_on = end < count,
                                          .seconds = (start / fps + (end - 1) / fps) / 2};
        struct image images[MAX_PICTURE_FRAMES] = {0};
        for (int i = start; added && i < end; i++)
            added = decode_frame(addition->media, frames, i, first, &images[i - start], error);
        added = added && add_piece(addition, images, end - start, piece, error);
        for (int i = 0; i < MAX_PICTURE_FRAMES; i++) image_free(&images[i]);
    }
    return added;
}

bool ud_media_add_video(ud_media *media, const ud_file *frames, size_t count, const ud_image_options *options,
                        ud_error *error) {
    struct addition addition = {.media = media, .kind = MEDIA_VIDEO};
    struct media_list *list = &media->lists[MEDIA_VIDEO];
    const size_t before = list->count;
    struct image_file first;
    if (media->engine->defaults.vision->video_token < 0)
        return FAIL(error, UD_ERR_UNSUPPORTED, "the model takes images, but no video");
    if (count == 0 || count > MAX_VIDEO_FRAMES)
        return FAIL(error, UD_ERR_INVALID, "a video has %zu frames, but must have from 1 to %d", count,
                    MAX_VIDEO_FRAMES);
    if (!open_file(media, frames[0], &first, error)) return FAIL_IN(error, "frame 0");
    if (plan_addition(&addition, options, first.width, first.height, (int)count, error) &&
        add_frames(&addition, frames, (int)count, &first, error))
        return finish_addition(&addition);
    drop_pieces(list, before);
    return false;
}
