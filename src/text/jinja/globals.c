#include <time.h>

#include "text/jinja/builtin.h"
#include "text/jinja/string_ops.h"

static struct value make_range(const struct call *call) {
    int64_t first = jinja_integer_of(call->run, call->arg[0]);
    if (call->arg[1].kind == VALUE_ABSENT) return jinja_range(call->run, (struct range){0, first, 1});
    int64_t stop = jinja_integer_of(call->run, call->arg[1]);
    return jinja_range(call->run, (struct range){first, stop, jinja_integer_argument(call, 2, 1)});
}

static void add_entries(struct run *run, struct dict *dict, const struct dict *more) {
    for (size_t i = 0; i < more->count; i++)
        jinja_dict_set(run, dict, more->entries[i].key, more->entries[i].value);
}

static void add_pairs(struct run *run, struct dict *dict, struct value iterable) {
    jinja_require_defined(run, iterable);
    struct value pairs = jinja_iterate(run, iterable);
    for (size_t i = 0; i < pairs.count; i++) {
        struct value pair = jinja_iterate(run, jinja_at(pairs, i));
        if (pair.count != 2) jinja_fail(run, "expected a key and a value, not %u items", pair.count);
        jinja_dict_set(run, dict, jinja_at(pair, 0), jinja_at(pair, 1));
    }
}

static struct value make_dict(const struct call *call) {
    struct dict *dict = JINJA_NEW(call->run, struct dict, 0);
    struct list sources = call->given->positional;
    if (sources.count > 1) jinja_fail(call->run, "expected at most one argument without a name");
    if (sources.count && sources.items[0].kind == VALUE_DICT)
        add_entries(call->run, dict, sources.items[0].dict);
    else if (sources.count)
        add_pairs(call->run, dict, sources.items[0]);
    add_entries(call->run, dict, &call->given->keywords);
    return jinja_dict(dict);
}

void jinja_check_attribute_name(struct run *run, struct value name) {
    if (name.kind == VALUE_STRING && name.size && name.text[0] == '_')
        jinja_fail(run, "a namespace cannot hold '%.*s'; choose a name without a leading underscore",
                   JINJA_QUOTE(name));
}

static struct value make_namespace(const struct call *call) {
    struct dict *dict = make_dict(call).dict;
    for (size_t i = 0; i < dict->count; i++) jinja_check_attribute_name(call->run, dict->entries[i].key);
    return (struct value){.kind = VALUE_NAMESPACE, .dict = dict};
}

static struct value raise_exception(const struct call *call) {
    struct value message = jinja_str(call->run, call->arg[0]);
    call->run->line = 0; /* these words are for whoever sent the conversation */
    jinja_fail(call->run, "%.*s", (int)message.size, message.text);
}

/* One directive at a time, because Python fills in %f itself and has no zone for %z and %Z. */
static struct value strftime_now(const struct call *call) {
    struct run *run = call->run;
    struct value format = jinja_string_of(run, call->arg[0]);
    struct timespec now;
    struct tm local;
    clock_gettime(CLOCK_REALTIME, &now);
    if (!localtime_r(&now.tv_sec, &local)) jinja_fail(run, "the date is out of range");

    size_t begin = jinja_begin_text(run);
    for (size_t at = 0, size; at < format.size; at += size) {
        char directive[4] = "", text[128];
        memcpy(directive, format.text + at, MIN(format.size - at, sizeof directive - 1));
        size = directive[0] != '%' || !directive[1]              ? 1
               : strchr("-_0^#EO", directive[1]) && directive[2] ? 3
                                                                 : 2;
        directive[size] = '\0';
        if (size == 1)
            jinja_write(run, directive, 1);
        else if (directive[1] == 'f')
            jinja_printf(run, "%06ld", now.tv_nsec / 1000);
        else if (directive[1] != 'z' && directive[1] != 'Z')
            jinja_write(run, text, strftime(text, sizeof text, directive, &local));
    }
    return jinja_end_text(run, begin);
}

const struct builtin jinja_globals[] = {
    {"namespace", make_namespace, .flags = BUILTIN_VARIADIC},
    {"dict", make_dict, .flags = BUILTIN_VARIADIC},
    {"range", make_range, {"start", "stop", "step"}, .required = 1},
    {"raise_exception", raise_exception, {"message"}, .required = 1},
    {"strftime_now", strftime_now, {"format"}, .required = 1},
    {.name = "cycler"},
    {.name = "joiner"},
    {.name = "lipsum"},
    {0},
};
