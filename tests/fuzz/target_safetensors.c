/* Safetensors, the index of shards, and the quantization schemes and EAGLE heads that are stored in them.
 *
 * A part called "tensors" stands for a model.safetensors whose lengths and offsets are right, which those of
 * a mutated file seldom are. It maps names to [DTYPE, SHAPE], with a list of integers to fill in as a third
 * item. Other tensors are filled with the part "data". Both are repeated as needed. */
#include "checkpoint/shards.h"
#include "fuzz/model_checks.h"

enum { MAX_DATA_BYTES = 4 << 20 };

static size_t bits_of(const char *dtype) {
    const char *digits = dtype ? strpbrk(dtype, "123456789") : NULL;
    return digits ? MIN(strtoul(digits, NULL, 10), 64) : 8;
}

static void append_tensor(struct buffer *data, const json_t *entry, ud_text filling) {
    const json_t *shape = json_array_get(entry, 1), *values = json_array_get(entry, 2);
    const size_t bits = bits_of(json_string_value(json_array_get(entry, 0))), start = data->length;
    size_t size = bits;
    for (size_t i = 0; i < json_array_size(shape); i++)
        size *= (size_t)json_integer_value(json_array_get(shape, i));
    size /= 8;
    if (size > MAX_DATA_BYTES - start) return;
    for (size_t i = 0; i < json_array_size(values); i++)
        buffer_append(data, &(json_int_t){json_integer_value(json_array_get(values, i))}, bits / 8);
    if (data->length == start) buffer_append(data, filling.data, filling.length);
    size_t filled = data->length - start;
    CHECK(buffer_resize(data, start + size));
    for (; filled < size; filled *= 2)
        memcpy(data->data + start + filled, data->data + start, MIN(filled, size - filled));
}

static void write_tensors(json_t *tensors, ud_text filling) {
    struct buffer data = {0}, file = {0};
    json_t *header = json_object(), *entry;
    const char *name;
    json_object_foreach(tensors, name, entry) {
        const size_t start = data.length;
        append_tensor(&data, entry, filling);
        json_object_set_new(header, name,
                            json_pack("{sO* sO* s[II]}", "dtype", json_array_get(entry, 0), "shape",
                                      json_array_get(entry, 1), "data_offsets", (json_int_t)start,
                                      (json_int_t)data.length));
    }
    char *text = json_dumps(header, JSON_COMPACT);
    CHECK(text);
    buffer_append(&file, &(uint64_t){strlen(text)}, sizeof(uint64_t));
    buffer_append_string(&file, text);
    buffer_append(&file, buffer_string(&data), data.length);
    scratch_write("model.safetensors", (ud_text){file.data, file.length});
    free(text);
    json_decref(header);
    buffer_free(&data);
    buffer_free(&file);
}

/* An index names files. This holds before any of them is opened. */
static void check_shards_stay_inside(void) {
    ud_error error;
    json_t *present = shards_list_folder(scratch_folder(), &error), *value;
    json_t *shards = shards_choose("the model", present, scratch_folder(), &error);
    const char *name;
    json_object_foreach(shards, name, value) {
        char *path = string_printf("/%s/", name);
        CHECK(path && name[0] != '/' && !strstr(path, "/../"));
        free(path);
    }
    json_decref(shards);
    json_decref(present);
}

bool fuzz_safetensors(const struct input *input, ud_error *error) {
    scratch_write_parts(input, (const char *const[]){"model.safetensors", "a.safetensors", "b.safetensors",
                                                     SHARDS_INDEX, "config.json", "preprocessor_config.json",
                                                     "quant_model_description.json", "quantize_config.json",
                                                     "quant_config.json", NULL});
    json_t *tensors = input_json(input, "tensors");
    const ud_text filling = input_part(input, "data");
    if (tensors) write_tensors(tensors, filling.length ? filling : (ud_text){"", 1});
    json_decref(tensors);
    if (input_part(input, SHARDS_INDEX).data) check_shards_stay_inside();
    return check_weights(input, error);
}
