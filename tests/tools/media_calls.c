/* media_calls MODEL PNG: uses ud_media as only a caller in C can, and prints what each call came to. The
 * model is a tiny Qwen3-VL. */
#include <stdio.h>
#include <string.h>

#include "updraft/updraft.h"

static ud_engine *open_engine(const char *model, ud_error *error) {
    ud_options *options = ud_options_new();
    ud_engine *engine = options && ud_options_set(options, "model-path", model, error)
                            ? ud_engine_open(options, error)
                            : NULL;
    ud_options_free(options);
    return engine;
}

static ud_generation *start(ud_engine *engine, const ud_media *media, size_t size) {
    const char *text = "<|image_pad|><|video_pad|>";
    ud_error error;
    ud_request request = UD_REQUEST_INIT;
    request.size = size;
    request.prompt = ud_tokenize(engine, text, strlen(text), true, &request.prompt_length, &error);
    request.media = media;
    request.max_new_tokens = 1;
    ud_generation *generation = ud_generate(engine, &request, &error);
    if (!generation) puts(error.message);
    ud_free(request.prompt);
    return generation;
}

static void add_video(ud_media *media, const ud_file frames[3], const ud_image_options *options) {
    ud_error error;
    puts(ud_media_add_video(media, frames, 3, options, &error) ? "added" : error.message);
}

int main(int argc, char **argv) {
    static char bytes[1 << 16];
    FILE *stream = argc == 3 ? fopen(argv[2], "rb") : NULL;
    if (!stream) return 2;
    const ud_file good = {bytes, fread(bytes, 1, sizeof bytes, stream)}, empty = {0};
    fclose(stream);

    ud_error error;
    ud_engine *engine = open_engine(argv[1], &error), *other = open_engine(argv[1], &error);
    ud_media *media = engine && other ? ud_media_new(engine, &error) : NULL;
    if (!media || !ud_media_add_image(media, good, NULL, &error)) return 1;
    add_video(media, (ud_file[]){good, good, empty}, NULL);
    add_video(media, (ud_file[]){good, good, good}, &(ud_image_options){0});
    add_video(media, (ud_file[]){good, good, good}, NULL);

    /* The last is from a caller that was compiled before requests had media. */
    ud_generation *generations[4];
    generations[0] = start(other, media, sizeof(ud_request));
    generations[1] = start(engine, media, sizeof(ud_request));
    generations[2] = start(engine, media, sizeof(ud_request));
    generations[3] = start(engine, media, offsetof(ud_request, media));
    ud_media_free(media);
    for (int i = 0; i < 4; i++) {
        if (generations[i])
            printf("%zu tokens\n", ud_generation_next(generations[i], UD_WAIT)->prompt_tokens);
        ud_generation_free(generations[i]);
    }
    ud_engine_close(engine);
    ud_engine_close(other);
    return 0;
}
