/* Budgets, cost and threads. tests/e2e/test_jinja.py checks the language against jinja2. */
#include <pthread.h>
#include <stdlib.h>

#include "text/chat_template.h"
#include "text/jinja/jinja.h"
#include "unit/unit.h"

#define SMALL ((struct jinja_limits){.steps = 1000000, .memory_bytes = 4 << 20, .text_bytes = 1 << 20})

static bool render(const char *source, const json_t *variables, struct jinja_limits limits,
                   struct buffer *text, ud_error *error) {
    struct jinja_template *template = jinja_compile(source, strlen(source), error);
    bool ok = template && jinja_render(template, variables, limits, text, error);
    jinja_free(template);
    return ok;
}

static void assert_refused(const char *source, const json_t *variables, const char *reason) {
    ud_error error;
    struct buffer text = {0};
    buffer_append_string(&text, "kept");
    assert_false(render(source, variables, SMALL, &text, &error));
    assert_contains(error.message, reason);
    assert_int_equal(error.status, UD_ERR_INVALID);
    assert_string_equal(text.data, "kept");
    buffer_free(&text);
}

static void test_runaway_templates_are_stopped(void **state) {
    (void)state;
    static const char *const cases[][2] = {
        {"a{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}", "steps"},
        {"{% set s = 'a' * 99999 %}{% for a in range(99999) %}{{ 'b' in s }}{% endfor %}", "steps"},
        {"{% set n = namespace(a=1, b=1) %}{% for i in range(99) %}"
         "{% set n.a, n.b = [n.a, n.a], [n.b, n.b] %}{% endfor %}{{ n.a == n.b }}",
         "steps"},
        {"{{ 'ab' * 9223372036854775807 }}", "a text of over"},
        {"{{ '%999999999999s' % 1 }}", "a text of over"},
        {"{% set s = 'a' * 9999 %}{% for a in range(999) %}{{ s }}{% endfor %}", "a text of over"},
        {"{{ [1, 2] * 9223372036854775807 }}", "memory"},
        {"{% set n = namespace(a=[1]) %}{% for i in range(99) %}{% set n.a = n.a + n.a %}{% endfor %}",
         "memory"},
        {"{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}", "levels deep"},
        {"{% for a in [1] recursive %}{{ loop([1]) }}{% endfor %}", "levels deep"},
        {"{% set n = namespace() %}{% set n.a = n %}{{ n }}", "levels deep"},
        {"{% set n = namespace(a=1) %}{% for i in range(2000) %}{% set n.a = [n.a] %}{% endfor %}{{ n.a | "
         "tojson }}",
         "levels deep"},
        {"{{ 9223372036854775807 + 1 }}", "64-bit"},
        {"{{ (-9223372036854775807 - 1) // -1 }}", "64-bit"},
        {"{{ 3 ** 99 }}", "64-bit"},
        {"{{ 'a' | urlize }}", "'urlize' is not supported"},
        {"caf\xE9", "not UTF-8"},
    };
    json_t *variables = json_object();
    for (size_t i = 0; i < COUNT_OF(cases); i++) assert_refused(cases[i][0], variables, cases[i][1]);
    json_decref(variables);
}

static void test_deep_source_is_refused(void **state) {
    (void)state;
    /* The start, what repeats, and the end. */
    static const char *const cases[][3] = {
        {"{{ ", "(", "}}"},         {"{{ ", "not ", "}}"},         {"{{ ", "-", "}}"},   {"{{ ", "f(", "}}"},
        {"{{ ", "a is eq [", "}}"}, {"{{ ", "1+", "1 }}"},         {"{{ a", "|e", "}}"}, {"{{ a", ".b", "}}"},
        {"", "{% if a %}", ""},     {"{{ ", "1 if a else ", "}}"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct buffer source = {0};
        buffer_append_string(&source, cases[i][0]);
        for (int level = 0; level < 5000; level++) buffer_append_string(&source, cases[i][1]);
        buffer_append_string(&source, cases[i][2]);
        assert_refused(source.data, NULL, "levels deep");
        buffer_free(&source);
    }
}

static void test_deep_input_is_refused(void **state) {
    (void)state;
    json_t *variables = json_object();
    for (int level = 0; level < 2000; level++) variables = json_pack("{so}", "a", variables);
    assert_refused("", variables, "levels deep");
    json_decref(variables);
}

enum { MESSAGE_BYTES = 500 };

static json_t *conversation(size_t count) {
    char content[MESSAGE_BYTES + 1] = "é";
    memset(content + 2, 'a', MESSAGE_BYTES - 2);
    json_t *messages = json_array();
    while (count--) json_array_append_new(messages, json_pack("{ss ss}", "role", "user", "content", content));
    return messages;
}

/* The budgets grow in step with the input, and are far too small for any quadratic cost. */
static void test_accumulating_is_linear(void **state) {
    (void)state;
    enum { COUNT = 4000, TOTAL = COUNT * MESSAGE_BYTES };
    static const char *const updates[] = {
        "{% set n.text = n.text + m.content[:9] + m.content[9:] %}",
        "{% set n.text = m.content ~ n.text if n.text | length else m.content %}",
        "{% set n.text = (n.text + m.content) | trim %}",
        "{% set n.list = n.list + [messages[loop.index0:][0].content] %}",
    };
    json_t *variables = json_pack("{so}", "messages", conversation(COUNT));
    struct jinja_limits limits = {
        .steps = (size_t)2 * TOTAL, .memory_bytes = (size_t)16 * TOTAL, .text_bytes = TOTAL};
    for (size_t i = 0; i < COUNT_OF(updates); i++) {
        ud_error error;
        struct buffer source = {0}, text = {0};
        buffer_printf(&source, "%s%s%s", "{% set n = namespace(text='', list=[]) %}{% for m in messages %}",
                      updates[i], "{% endfor %}{{ n.text }}{% for item in n.list %}{{ item }}{% endfor %}");
        if (!render(source.data, variables, limits, &text, &error))
            fail_msg("%s: %s", updates[i], error.message);
        assert_int_equal(text.length, TOTAL);
        buffer_free(&source);
        buffer_free(&text);
    }
    json_decref(variables);
}

static void test_loops_give_their_memory_back(void **state) {
    (void)state;
    json_t *variables = json_pack("{so}", "messages", conversation(300));
    struct jinja_limits limits = JINJA_LIMITS;
    limits.memory_bytes = 1 << 20;
    ud_error error;
    struct buffer text = {0};
    assert_true(render(
        "{% set n = namespace(count=0) %}{% for a in messages %}{% for b in messages[::-1] %}"
        "{% set n.count = n.count + (a.role + b.content) | length %}{% endfor %}{% endfor %}{{ n.count }}",
        variables, limits, &text, &error));
    assert_string_equal(text.data, "45270000");
    buffer_free(&text);
    json_decref(variables);
}

struct worker {
    pthread_t thread;
    const struct chat_template *template;
    const struct chat_input *input;
    struct buffer prompts;
};

enum { ROUNDS = 50 };

static void *render_often(void *argument) {
    struct worker *worker = argument;
    ud_error error;
    for (int i = 0; i < ROUNDS; i++)
        chat_template_render(worker->template, worker->input, &worker->prompts, &error);
    return NULL;
}

static void test_threads_share_a_template_and_its_input(void **state) {
    (void)state;
    ud_error error;
    struct chat_template *template = chat_template_load("no such folder", "chatml", &error);
    assert_non_null(template);
    struct chat_input input = {
        .messages = json_pack("[{ss ss sn} {ss ss ss}]", "role", "user", "content", "Hi", "name", "role",
                              "assistant", "content", "Well, ", "reasoning", "Hm"),
        .continue_final_message = true,
    };
    json_t *before = json_deep_copy(input.messages);
    struct buffer expected = {0};
    for (int i = 0; i < ROUNDS; i++)
        buffer_append_string(&expected, "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\nWell, ");

    struct worker workers[4];
    for (size_t i = 0; i < COUNT_OF(workers); i++) {
        workers[i] = (struct worker){.template = template, .input = &input};
        assert_int_equal(pthread_create(&workers[i].thread, NULL, render_often, &workers[i]), 0);
    }
    for (size_t i = 0; i < COUNT_OF(workers); i++) {
        pthread_join(workers[i].thread, NULL);
        assert_string_equal(buffer_string(&workers[i].prompts), expected.data);
        buffer_free(&workers[i].prompts);
    }
    assert_true(json_equal(input.messages, before));
    buffer_free(&expected);
    json_decref(before);
    json_decref(input.messages);
    chat_template_free(template);
}

static bool rationed;
static int allocations_left;

static void *failing_malloc(size_t size) {
    return rationed && allocations_left-- == 0 ? NULL : malloc(size);
}

/* Before base/json_text.c puts its own hooks on top. */
__attribute__((constructor(101))) static void add_failing_malloc(void) {
    json_set_alloc_funcs(failing_malloc, free);
}

/* Fails each of jansson's allocations in turn. */
static void test_running_out_of_memory_is_an_error(void **state) {
    (void)state;
    struct chat_input input = {.messages = conversation(2),
                               .tools = json_pack("[{ss}]", "name", "ping"),
                               .continue_final_message = true};
    int failures = 0;
    for (bool ok = false; !ok; failures += !ok) {
        ud_error error;
        struct buffer prompt = {0};
        allocations_left = failures;
        rationed = true;
        struct chat_template *template = chat_template_load("no such folder", "chatml", &error);
        ok = template && chat_template_render(template, &input, &prompt, &error);
        rationed = false;
        assert_true(ok ? allocations_left >= 0 : error.status == UD_ERR_MEMORY && prompt.length == 0);
        chat_template_free(template);
        buffer_free(&prompt);
    }
    assert_true(failures > 20);
    json_decref(input.messages);
    json_decref(input.tools);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(test_runaway_templates_are_stopped),
        cmocka_unit_test(test_deep_source_is_refused),
        cmocka_unit_test(test_deep_input_is_refused),
        cmocka_unit_test(test_accumulating_is_linear),
        cmocka_unit_test(test_loops_give_their_memory_back),
        cmocka_unit_test(test_threads_share_a_template_and_its_input),
        cmocka_unit_test(test_running_out_of_memory_is_an_error),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
