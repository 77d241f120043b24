#include "checkpoint/pickle/machine.h"

#include <stdlib.h>

#include "base/buffer.h"
#include "checkpoint/pickle/zip.h"

/* A tensor takes about twenty values. */
enum { MAX_VALUES = 1 << 22, MAX_SHOWN_NAME = 100 };

enum role { MAKES_DICT, MAKES_TENSOR, WRAPS_TENSOR, NAMES_TYPE };

static const struct global {
    const char *module, *name;
    enum role role;
    struct stored_type type;
} globals[] = {
    {"collections", "OrderedDict", MAKES_DICT, {0}},
    {"torch._utils", "_rebuild_tensor", MAKES_TENSOR, {0}},
    {"torch._utils", "_rebuild_tensor_v2", MAKES_TENSOR, {0}},
    {"torch._utils", "_rebuild_parameter", WRAPS_TENSOR, {0}},
    {"torch", "BFloat16Storage", NAMES_TYPE, {"BF16", 16, DTYPE_BF16}},
    {"torch", "HalfStorage", NAMES_TYPE, {"F16", 16, DTYPE_F16}},
    {"torch", "FloatStorage", NAMES_TYPE, {"F32", 32, DTYPE_F32}},
    {"torch", "DoubleStorage", NAMES_TYPE, {"F64", 64, DTYPE_COUNT}},
    {"torch", "LongStorage", NAMES_TYPE, {"I64", 64, DTYPE_COUNT}},
    {"torch", "IntStorage", NAMES_TYPE, {"I32", 32, DTYPE_COUNT}},
    {"torch", "ShortStorage", NAMES_TYPE, {"I16", 16, DTYPE_COUNT}},
    {"torch", "CharStorage", NAMES_TYPE, {"I8", 8, DTYPE_COUNT}},
    {"torch", "ByteStorage", NAMES_TYPE, {"U8", 8, DTYPE_COUNT}},
    {"torch", "BoolStorage", NAMES_TYPE, {"BOOL", 8, DTYPE_COUNT}},
};

/* One instruction, with the number that follows its code. */
struct step {
    struct machine *machine;
    uint64_t operand;
    ud_error *error;
};

static bool malformed(struct step step) {
    return FAIL(step.error, UD_ERR_CORRUPT, "its pickle is malformed before byte %zu; " DAMAGED,
                step.machine->at);
}

static bool append(struct step step, struct values *list, struct value value) {
    if (list->count == MAX_VALUES)
        return FAIL(step.error, UD_ERR_UNSUPPORTED,
                    "its pickle holds more than %d values; convert the model to safetensors", MAX_VALUES);
    if (!ARRAY_RESERVE(list->values, list->capacity, list->count + 1))
        return FAIL_MEMORY(step.error, "a pickle");
    list->values[list->count++] = value;
    return true;
}

static bool push(struct step step, enum value_kind kind, size_t count, int64_t number) {
    return append(step, &step.machine->stack, (struct value){kind, (uint32_t)count, number});
}

/* The last `count` values of the stack, or NULL. */
static struct value *top(struct step step, size_t count) {
    const struct values *stack = &step.machine->stack;
    if (stack->count >= count && stack->values) return stack->values + stack->count - count;
    malformed(step);
    return NULL;
}

static bool skip(struct step step, uint64_t count) {
    step.machine->overran = count > step.machine->size - step.machine->at;
    if (step.machine->overran) return malformed(step);
    step.machine->at += count;
    return true;
}

/* How many values lie above the last mark. With no mark it is all, and taking the mark too then fails. */
static size_t marked(const struct machine *machine) {
    size_t count = 0;
    while (count < machine->stack.count &&
           machine->stack.values[machine->stack.count - 1 - count].kind != VALUE_MARK)
        count++;
    return count;
}

/* ---- Plain data ---- */

static bool ignore(struct step step) {
    (void)step;
    return true;
}

static bool push_mark(struct step step) {
    return push(step, VALUE_MARK, 0, 0);
}

static bool push_none(struct step step) {
    return push(step, VALUE_NONE, 0, 0);
}

static bool push_other(struct step step) {
    return push(step, VALUE_OTHER, 0, 0);
}

static bool push_integer(struct step step) {
    return push(step, VALUE_INTEGER, 0, (int32_t)step.operand);
}

/* Only sizes matter, so one that is negative or too long is of no interest. */
static bool push_long(struct step step) {
    const unsigned char *digits = step.machine->bytes + step.machine->at;
    if (!skip(step, step.operand)) return false;
    if (step.operand > 8 || (step.operand && digits[step.operand - 1] >= 0x80)) return push_other(step);
    return push(step, VALUE_INTEGER, 0, (int64_t)little_endian(digits, step.operand));
}

static bool push_text(struct step step) {
    const size_t start = step.machine->at;
    return skip(step, step.operand) && push(step, VALUE_TEXT, step.operand, (int64_t)start);
}

static bool push_container(struct step step) {
    return push(step, VALUE_CONTAINER, 0, (int64_t)step.machine->at);
}

static bool make_tuple(struct step step, size_t count, size_t marks) {
    struct machine *machine = step.machine;
    const size_t first = machine->items.count;
    if (count + marks > machine->stack.count) return malformed(step);
    const size_t start = machine->stack.count - count;
    for (size_t i = 0; i < count; i++)
        if (!append(step, &machine->items, machine->stack.values[start + i])) return false;
    machine->stack.count -= count + marks;
    return push(step, VALUE_TUPLE, count, (int64_t)first);
}

static bool short_tuple(struct step step) {
    return make_tuple(step, step.operand, 0);
}

static bool marked_tuple(struct step step) {
    return make_tuple(step, marked(step.machine), 1);
}

/* Members take `width` values each: 2 in a dict, and 1 in a list. */
static bool add_members(struct step step, size_t count, size_t marks) {
    struct values *members = &step.machine->members;
    const size_t width = step.operand;
    const struct value *container = top(step, 1 + marks + count);
    if (!container) return false;
    if (container->kind != VALUE_CONTAINER || count % width) return malformed(step);
    for (const struct value *at = container + 1 + marks, *end = at + count; at < end; at += width)
        if (!append(step, members, *container) ||
            !append(step, members, width == 2 ? *at : (struct value){0}) ||
            !append(step, members, at[width - 1]))
            return false;
    step.machine->stack.count -= marks + count;
    return true;
}

static bool add_one(struct step step) {
    return add_members(step, step.operand, 0);
}

static bool add_marked(struct step step) {
    return add_members(step, marked(step.machine), 1);
}

/* Writers number what they remember in order, from 0 or from 1. */
static bool remember(struct step step) {
    struct values *memo = &step.machine->memo;
    const struct value *value = top(step, 1);
    if (!value) return false;
    if (step.operand > memo->count + 1) return malformed(step);
    while (memo->count <= step.operand)
        if (!append(step, memo, (struct value){0})) return false;
    memo->values[step.operand] = *value;
    return true;
}

static bool remember_next(struct step step) {
    step.operand = step.machine->memo.count;
    return remember(step);
}

static bool recall(struct step step) {
    const struct values *memo = &step.machine->memo;
    return step.operand < memo->count ? append(step, &step.machine->stack, memo->values[step.operand])
                                      : malformed(step);
}

/* ---- Globals and calls ---- */

static bool spells(const struct machine *machine, struct value text, const char *word) {
    return text.count == strlen(word) && memcmp(machine->bytes + text.number, word, text.count) == 0;
}

static bool global_from_stack(struct step step) {
    const struct machine *machine = step.machine;
    struct value *names = top(step, 2);
    if (!names) return false;
    if (names[0].kind != VALUE_TEXT || names[1].kind != VALUE_TEXT) return malformed(step);
    for (size_t i = 0; i < COUNT_OF(globals); i++) {
        if (!spells(machine, names[0], globals[i].module) || !spells(machine, names[1], globals[i].name))
            continue;
        step.machine->stack.count -= 2;
        return push(step, VALUE_GLOBAL, 0, (int64_t)i);
    }
    return FAIL(
        step.error, UD_ERR_UNSUPPORTED,
        "its pickle refers to %.*s.%.*s, but only plain tensors are read, and no code is run; use the "
        "model's safetensors release",
        (int)MIN(names[0].count, MAX_SHOWN_NAME), (const char *)machine->bytes + names[0].number,
        (int)MIN(names[1].count, MAX_SHOWN_NAME), (const char *)machine->bytes + names[1].number);
}

static bool push_line(struct step step) {
    const unsigned char *start = step.machine->bytes + step.machine->at;
    const unsigned char *end = memchr(start, '\n', step.machine->size - step.machine->at);
    if (!end) return malformed(step);
    step.operand = end - start;
    return push_text(step) && skip(step, 1);
}

static bool global_from_lines(struct step step) {
    for (int line = 0; line < 2; line++)
        if (!push_line(step)) return false;
    return global_from_stack(step);
}

static bool call(struct step step) {
    struct value *callee = top(step, 2);
    if (!callee) return false;
    const struct value arguments = callee[1], first = machine_item(step.machine, arguments, 0);
    if (callee->kind != VALUE_GLOBAL || arguments.kind != VALUE_TUPLE) return malformed(step);
    const enum role role = globals[callee->number].role;
    step.machine->stack.count -= 2;
    if (role == MAKES_DICT && arguments.count == 0) return push_container(step);
    if (role == MAKES_TENSOR) return push(step, VALUE_TENSOR, arguments.count, arguments.number);
    return role == WRAPS_TENSOR && first.kind == VALUE_TENSOR ? append(step, &step.machine->stack, first)
                                                              : malformed(step);
}

/* A module's state has an attribute with the versions of its parts, which is of no use here. */
static bool drop_attributes(struct step step) {
    const struct value *object = top(step, 2);
    if (!object) return false;
    step.machine->stack.count--;
    return object->kind == VALUE_CONTAINER || malformed(step);
}

static bool name_storage(struct step step) {
    struct value *id = top(step, 1);
    if (!id) return false;
    if (id->kind != VALUE_TUPLE) return malformed(step);
    id->kind = VALUE_STORAGE;
    return true;
}

/* ---- Running ---- */

/* Those that protocols 2 to 5 use for a dict of tensors, by their names in Python's pickletools. */
static const struct instruction {
    bool (*run)(struct step step);
    unsigned operand_bytes, fixed_operand;
} instructions[256] = {
    [0x80] = {ignore, 1, 0},            /* PROTO */
    [0x95] = {ignore, 8, 0},            /* FRAME */
    ['('] = {push_mark, 0, 0},          /* MARK */
    ['N'] = {push_none, 0, 0},          /* NONE */
    [0x88] = {push_integer, 0, 1},      /* NEWTRUE */
    [0x89] = {push_integer, 0, 0},      /* NEWFALSE */
    ['K'] = {push_integer, 1, 0},       /* BININT1 */
    ['M'] = {push_integer, 2, 0},       /* BININT2 */
    ['J'] = {push_integer, 4, 0},       /* BININT */
    [0x8a] = {push_long, 1, 0},         /* LONG1 */
    ['G'] = {push_other, 8, 0},         /* BINFLOAT */
    [0x8c] = {push_text, 1, 0},         /* SHORT_BINUNICODE */
    ['X'] = {push_text, 4, 0},          /* BINUNICODE */
    ['U'] = {push_text, 1, 0},          /* SHORT_BINSTRING */
    ['T'] = {push_text, 4, 0},          /* BINSTRING */
    [')'] = {short_tuple, 0, 0},        /* EMPTY_TUPLE */
    [0x85] = {short_tuple, 0, 1},       /* TUPLE1 */
    [0x86] = {short_tuple, 0, 2},       /* TUPLE2 */
    [0x87] = {short_tuple, 0, 3},       /* TUPLE3 */
    ['t'] = {marked_tuple, 0, 0},       /* TUPLE */
    [']'] = {push_container, 0, 0},     /* EMPTY_LIST */
    ['a'] = {add_one, 0, 1},            /* APPEND */
    ['e'] = {add_marked, 0, 1},         /* APPENDS */
    ['}'] = {push_container, 0, 0},     /* EMPTY_DICT */
    ['s'] = {add_one, 0, 2},            /* SETITEM */
    ['u'] = {add_marked, 0, 2},         /* SETITEMS */
    ['q'] = {remember, 1, 0},           /* BINPUT */
    ['r'] = {remember, 4, 0},           /* LONG_BINPUT */
    [0x94] = {remember_next, 0, 0},     /* MEMOIZE */
    ['h'] = {recall, 1, 0},             /* BINGET */
    ['j'] = {recall, 4, 0},             /* LONG_BINGET */
    ['c'] = {global_from_lines, 0, 0},  /* GLOBAL */
    [0x93] = {global_from_stack, 0, 0}, /* STACK_GLOBAL */
    ['R'] = {call, 0, 0},               /* REDUCE */
    ['b'] = {drop_attributes, 0, 0},    /* BUILD */
    ['Q'] = {name_storage, 0, 0},       /* BINPERSID */
};

bool machine_run(struct machine *machine, struct value *result, ud_error *error) {
    struct step step = {.machine = machine, .error = error};
    machine->stack.count = machine->memo.count = 0;
    while (skip(step, 1)) {
        const unsigned char *code = machine->bytes + machine->at - 1;
        const struct instruction *instruction = &instructions[*code];
        if (*code == '.') {
            if (machine->stack.count != 1) return malformed(step);
            *result = machine->stack.values[0];
            return true;
        }
        if (!instruction->run)
            return FAIL(
                error, UD_ERR_UNSUPPORTED,
                "its pickle has instruction 0x%02x at byte %zu, which no dict of tensors needs; use the "
                "model's safetensors release",
                *code, machine->at - 1);
        if (!skip(step, instruction->operand_bytes)) return false;
        step.operand = instruction->fixed_operand + little_endian(code + 1, instruction->operand_bytes);
        if (!instruction->run(step)) return false;
    }
    return false;
}

void machine_free(struct machine *machine) {
    free(machine->stack.values);
    free(machine->memo.values);
    free(machine->items.values);
    free(machine->members.values);
}

struct value machine_item(const struct machine *machine, struct value tuple, size_t index) {
    const bool has_items =
        tuple.kind == VALUE_TUPLE || tuple.kind == VALUE_STORAGE || tuple.kind == VALUE_TENSOR;
    return has_items && index < tuple.count ? machine->items.values[tuple.number + index] : (struct value){0};
}

bool machine_next_member(const struct machine *machine, struct value container, size_t *cursor,
                         struct value *key, struct value *value) {
    while (container.kind == VALUE_CONTAINER && *cursor < machine->members.count) {
        const struct value *member = machine->members.values + *cursor;
        *cursor += 3;
        if (member->number != container.number) continue;
        *key = member[1];
        *value = member[2];
        return true;
    }
    return false;
}

bool machine_text(const struct machine *machine, struct value value, char *text, size_t size) {
    if (value.kind != VALUE_TEXT || value.count >= size) return false;
    memcpy(text, machine->bytes + value.number, value.count);
    text[value.count] = 0;
    return strlen(text) == value.count;
}

const struct stored_type *value_storage_type(struct value value) {
    return value.kind == VALUE_GLOBAL && globals[value.number].role == NAMES_TYPE
               ? &globals[value.number].type
               : NULL;
}
