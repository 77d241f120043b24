#include <errno.h>
#include <math.h>
#include <unistd.h>
#include <utf8proc.h>

#include "base/arena.h"
#include "base/dtype.h"
#include "base/json_file.h"
#include "base/utf8.h"
#include "unit/scratch.h"

/* A 16-bit float's magnitude, from the format's definition. Infinity's bits give the next power of two. */
static double defined_value(enum dtype dtype, int bits) {
    const int fraction_bits = dtype == DTYPE_F16 ? 10 : 7, bias = dtype == DTYPE_F16 ? 15 : 127;
    const int exponent = bits >> fraction_bits, fraction = bits % (1 << fraction_bits);
    return ldexp(fraction + (exponent ? 1 << fraction_bits : 0), MAX(exponent, 1) - bias - fraction_bits);
}

static void assert_narrows(enum dtype dtype, float value, int bits) {
    uint16_t narrow[2];
    dtype_convert(narrow, dtype, (float[]){value, -value}, DTYPE_F32, 2);
    assert_int_equal(narrow[0], bits);
    assert_int_equal(narrow[1], bits | 0x8000);
}

static void every_value_and_every_tie_converts_as_defined(void **state) {
    (void)state;
    for (enum dtype dtype = DTYPE_F16; dtype <= DTYPE_BF16; dtype++) {
        const int infinity = dtype == DTYPE_F16 ? 0x7C00 : 0x7F80;
        for (int bits = 0; bits < infinity; bits++) {
            const float value = (float)defined_value(dtype, bits);
            const float tie = (float)((value + defined_value(dtype, bits + 1)) / 2);
            assert_int_equal(f32_to_bits(dtype_get(dtype, &(uint16_t){bits}, 0)), f32_to_bits(value));
            assert_int_equal(f32_to_bits(dtype_get(dtype, &(uint16_t){bits | 0x8000}, 0)),
                             f32_to_bits(-value));
            assert_narrows(dtype, value, bits);
            assert_narrows(dtype, nextafterf(tie, 0), bits);
            assert_narrows(dtype, tie, bits + bits % 2);
            assert_narrows(dtype, nextafterf(tie, INFINITY), bits + 1);
        }
        assert_narrows(dtype, INFINITY, infinity);
        assert_true(dtype_get(dtype, &(uint16_t){infinity}, 0) == INFINITY);
        for (int shift = 0; shift < 23; shift++) {
            uint16_t narrow;
            dtype_set(dtype, &narrow, 0, f32_from_bits(0x7F800000 | 1 << shift));
            assert_true(isnan(dtype_get(dtype, &narrow, 0)));
        }
    }
}

static void float16_agrees_with_the_compiler(void **state) {
    (void)state;
#ifdef __FLT16_MAX__
    for (uint64_t bits = 0; bits <= UINT32_MAX; bits += 4093) {
        const float value = f32_from_bits((uint32_t)bits), rounded = (float)(_Float16)value;
        if (!isnan(value)) assert_int_equal(f32_to_bits(f16_to_f32(f32_to_f16(value))), f32_to_bits(rounded));
    }
#else
    skip();
#endif
}

static void utf8_agrees_with_utf8proc(void **state) {
    (void)state;
    for (int32_t code = 0, decoded; code <= 0x10FFFF; code = code == 0xD7FF ? 0xE000 : code + 1) {
        char own[4];
        uint8_t theirs[4];
        const size_t length = utf8_encode(code, own);
        assert_int_equal(length, utf8proc_encode_char(code, theirs));
        assert_true(memcmp(own, theirs, length) == 0 && utf8_decode(own, length, &decoded) == length &&
                    decoded == code);
        if (length > 1)
            assert_true(utf8_decode(own, length - 1, &decoded) == length - 1 && decoded == UTF8_INCOMPLETE);
    }
    static const uint8_t tails[] = {0x7F, 0x80, 0xBF, 0xC0};
    for (int i = 0; i < 1 << 20; i++) {
        const uint8_t bytes[] = {i >> 12, i >> 4, tails[i >> 2 & 3], tails[i & 3]};
        int32_t own, theirs;
        utf8_decode((const char *)bytes, sizeof bytes, &own);
        assert_int_equal(own, utf8proc_iterate(bytes, sizeof bytes, &theirs) > 0 ? theirs : UTF8_INVALID);
    }
}

static void a_broken_sequence_is_its_longest_valid_prefix(void **state) {
    int32_t code;
    (void)state;
    assert_int_equal(utf8_decode("\xF0\x9F\x98z", 4, &code), 3);
    assert_int_equal(utf8_decode("\xED\xA0\x80", 3, &code), 1);
    assert_true(utf8_is_valid("é\0é", 5));
    assert_false(utf8_is_valid("éé", 3));
}

static void an_error_is_one_line_of_utf8(void **state) {
    char long_name[2001] = "";
    ud_error error;
    (void)state;
    error_set_errno(&error, ENOENT, "cannot open %s", "é\n\x1B\xFF");
    error_prefix(&error, "step %d", 2);
    assert_int_equal(error.status, UD_ERR_NOT_FOUND);
    assert_string_equal(error.message, "step 2: cannot open é???: No such file or directory");
    for (int i = 0; i < 2000; i++) long_name[i] = "é"[i % 2];
    error_prefix(&error, "%s", long_name);
    assert_int_equal(strlen(error.message), sizeof error.message - 1);
    assert_true(utf8_is_valid(error.message, strlen(error.message)));
}

static void a_buffer_grows_and_remembers_failure(void **state) {
    struct buffer buffer = {0};
    (void)state;
    assert_string_equal(buffer_string(&buffer), "");
    for (int i = 0; i < 1000; i++) buffer_printf(&buffer, "%03d", i);
    assert_string_equal(buffer.data + 2994, "998999");
    buffer_truncate(&buffer, 4);
    buffer_append_byte(&buffer, '!');
    assert_false(buffer_reserve(&buffer, SIZE_MAX - 2));
    buffer_append_string(&buffer, "lost");
    assert_string_equal(buffer.data, "0000!");
    assert_null(buffer_release(&buffer));

    int64_t *items = NULL;
    size_t capacity = 0;
    assert_false(ARRAY_RESERVE(items, capacity, SIZE_MAX / 8 + 2));
}

static void an_arena_gives_zeroed_aligned_memory(void **state) {
    struct arena arena = {0};
    ud_error error;
    (void)state;
    for (size_t size = 1; size < 10000000; size *= 3) {
        char *memory = arena_alloc(&arena, size, 1, "a test", &error);
        assert_int_equal((uintptr_t)memory % CACHE_LINE, 0);
        assert_int_equal(memory[0] | memory[size - 1], 0);
        memory[0] = memory[size - 1] = 1;
    }
    assert_null(arena_alloc(&arena, SIZE_MAX / 8 + 2, 8, "a test", &error));
    assert_contains(error.message, "for a test");
    arena_free(&arena);
}

static void files_read_alike_however_they_were_saved(void **state) {
    static const struct {
        const char *saved, *read, *complaint;
    } files[] = {{"a\nb\n", "a\nb\n", NULL},
                 {"\xEF\xBB\xBF"
                  "a\r\nb\r\n",
                  "a\nb\n", NULL},
                 {"", "", NULL},
                 {"\xFF\xFEz", "", "UTF-16"},
                 {"0123456789", "", "limit of 9 bytes"}};
    char *target = path_join(*state, "text"), *link = path_join(*state, "link");
    struct buffer text = {0};
    ud_error error;
    assert_int_equal(symlink(target, link), 0);
    assert_false(file_exists(link));
    assert_false(file_read_text(target, 9, &text, &error));
    assert_int_equal(error.status, UD_ERR_NOT_FOUND);
    /* A broken link must not pass for an optional file that was left out. */
    assert_false(file_read_text(link, 9, &text, &error));
    assert_int_equal(error.status, UD_ERR_IO);
    assert_non_null(strstr(error.message, "is a link to"));
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        scratch_write(*state, "text", files[i].saved);
        assert_int_equal(file_read_text(link, 9, &text, &error), !files[i].complaint);
        assert_string_equal(buffer_string(&text), files[i].read);
        if (files[i].complaint) assert_contains(error.message, files[i].complaint);
        buffer_free(&text);
    }
    assert_true(file_exists(link) && folder_exists(*state));
    assert_false(file_exists(*state));
    assert_false(file_read_text(*state, 9, &text, &error));
    free(target);
    free(link);
}

static json_t *load_json(const char *folder, const char *text, ud_error *error) {
    scratch_write(folder, "file.json", text);
    char *path = path_join(folder, "file.json");
    json_t *root = json_file_load(path, error);
    free(path);
    return root;
}

static void json_takes_the_numbers_that_python_writes(void **state) {
    ud_error error;
    json_t *root = load_json(*state,
                             "{\"a\": [1000000000000000019884624838656, NaN, -Infinity, 7, 1e-5, true],"
                             " \"NaN\": \"\\\" 1000000000000000019884624838656\"}",
                             &error);
    json_t *expected =
        json_pack("{s[fnnifb]ss}", "a", 1e30, 7, 1e-5, true, "NaN", "\" 1000000000000000019884624838656");
    assert_true(json_equal(root, expected));
    json_decref(root);
    json_decref(expected);

    assert_null(load_json(*state, "{\n\"a\": \"cut\\", &error));
    assert_contains(error.message, "line 2");
    assert_null(load_json(*state, "[]", &error));
    assert_contains(error.message, "must hold a JSON object");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_value_and_every_tie_converts_as_defined),
        cmocka_unit_test(float16_agrees_with_the_compiler),
        cmocka_unit_test(utf8_agrees_with_utf8proc),
        cmocka_unit_test(a_broken_sequence_is_its_longest_valid_prefix),
        cmocka_unit_test(an_error_is_one_line_of_utf8),
        cmocka_unit_test(a_buffer_grows_and_remembers_failure),
        cmocka_unit_test(an_arena_gives_zeroed_aligned_memory),
        cmocka_unit_test(files_read_alike_however_they_were_saved),
        cmocka_unit_test(json_takes_the_numbers_that_python_writes),
    };
    return cmocka_run_group_tests(tests, scratch_setup, scratch_teardown);
}
