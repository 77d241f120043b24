#include "base/buffer.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool array_reserve(void *items_address, size_t *capacity, size_t needed, size_t item_size) {
    if (needed <= *capacity) return true;
    if (needed > SIZE_MAX / 4 / item_size) return false;
    size_t grown = MAX(MAX(needed, *capacity * 2), (size_t)16);
    void *items;
    memcpy(&items, items_address, sizeof items);
    items = realloc(items, grown * item_size);
    if (!items) return false;
    memcpy(items_address, &items, sizeof items);
    *capacity = grown;
    return true;
}

bool buffer_reserve(struct buffer *buffer, size_t extra) {
    buffer->failed = buffer->failed || extra > SIZE_MAX / 4 ||
                     !ARRAY_RESERVE(buffer->data, buffer->capacity, buffer->length + extra + 1);
    if (!buffer->failed) buffer->data[buffer->length] = '\0';
    return !buffer->failed;
}

void buffer_append(struct buffer *buffer, const void *bytes, size_t length) {
    if (!buffer_reserve(buffer, length) || length == 0) return;
    memcpy(buffer->data + buffer->length, bytes, length);
    buffer->length += length;
    buffer->data[buffer->length] = '\0';
}

void buffer_append_string(struct buffer *buffer, const char *string) {
    buffer_append(buffer, string, strlen(string));
}

void buffer_append_byte(struct buffer *buffer, char byte) {
    buffer_append(buffer, &byte, 1);
}

static void append_formatted(struct buffer *buffer, const char *format, va_list arguments) {
    va_list again;
    va_copy(again, arguments);
    int length = vsnprintf(NULL, 0, format, arguments);
    if (length < 0) buffer->failed = true;
    if (buffer_reserve(buffer, (size_t)length))
        buffer->length += (size_t)vsnprintf(buffer->data + buffer->length, (size_t)length + 1, format, again);
    va_end(again);
}

void buffer_printf(struct buffer *buffer, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    append_formatted(buffer, format, arguments);
    va_end(arguments);
}

void buffer_truncate(struct buffer *buffer, size_t length) {
    if (length >= buffer->length) return;
    buffer->length = length;
    buffer->data[length] = '\0';
}

bool buffer_resize(struct buffer *buffer, size_t length) {
    if (!buffer_reserve(buffer, length > buffer->length ? length - buffer->length : 0)) return false;
    buffer->length = length;
    buffer->data[length] = '\0';
    return true;
}

char *buffer_release(struct buffer *buffer) {
    char *data = NULL;
    if (buffer_reserve(buffer, 0)) {
        data = buffer->data;
        buffer->data = NULL;
    }
    buffer_free(buffer);
    return data;
}

void buffer_free(struct buffer *buffer) {
    free(buffer->data);
    *buffer = (struct buffer){0};
}

char *string_printf(const char *format, ...) {
    struct buffer buffer = {0};
    va_list arguments;
    va_start(arguments, format);
    append_formatted(&buffer, format, arguments);
    va_end(arguments);
    return buffer_release(&buffer);
}
