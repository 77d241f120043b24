/* image_read [resize|pad WIDTH HEIGHT] < FILE: prints "WIDTH HEIGHT", a newline and the RGB pixels. A failure
 * prints "STATUS MESSAGE" and exits with 1. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/buffer.h"
#include "image/decode.h"

enum { MAX_PIXELS = 64 << 20, GREY = 127 };

static bool change(struct image *image, char **words, ud_error *error) {
    const int width = (int)strtol(words[1], NULL, 10), height = (int)strtol(words[2], NULL, 10);
    struct image source = *image;
    const bool changed = strcmp(words[0], "pad") == 0 ? image_pad(image, &source, width, height, GREY, error)
                                                      : image_resize(image, &source, width, height, error);
    image_free(&source);
    return changed;
}

int main(int argc, char **argv) {
    struct buffer bytes = {0};
    char chunk[1 << 16];
    for (size_t size; (size = fread(chunk, 1, sizeof chunk, stdin));) buffer_append(&bytes, chunk, size);

    ud_error error;
    struct image_file file;
    struct image image = {0};
    const bool read = image_file_open(&file, (ud_text){bytes.data, bytes.length}, MAX_PIXELS, &error) &&
                      image_file_decode(&file, &image, &error) &&
                      (argc < 4 || change(&image, argv + 1, &error));
    if (read) {
        printf("%d %d\n", image.width, image.height);
        fwrite(image.pixels, 1, image_bytes(&image), stdout);
    } else {
        printf("%d %s\n", error.status, error.message);
    }
    image_free(&image);
    buffer_free(&bytes);
    return !read;
}
