#include "sample/grammar/automaton.h"

#include <stdlib.h>
#include <string.h>

/* Derivatives nest a little deeper than what was compiled. */
static const struct term_limits limits = {"following the output", .work = 10000000, .bytes = 128 << 20,
                                          .depth = 2000};

static struct item item_at(const uint32_t *words) {
    return (struct item){words[0], words[1], words[2]};
}

static void push_item(struct terms *terms, struct item item) {
    terms_push(terms, (uint32_t[]){item.row, item.rule, item.term}, ITEM_WORDS);
}

size_t automaton_items(const struct automaton *automaton, grammar_state state, const struct item **items) {
    if (state < FIRST_STATE) return 0;
    uint32_t id = automaton->table[state + STATE_ITEMS];
    *items = (const struct item *)(pool_list(&automaton->states, id) + 1);
    return pool_length(&automaton->states, id) / ITEM_WORDS;
}

/* ---- Storing states ---- */

/* Returns its offset. */
static uint32_t make_layout(struct automaton *automaton, uint32_t firsts, uint32_t cuts) {
    struct terms *terms = &automaton->terms;
    bool is_new;
    uint32_t id = terms_intern(terms, &automaton->layouts, (uint32_t[]){firsts, cuts}, 2, &is_new);
    if (terms_failed(terms)) return 0;
    uint32_t *notes = pool_notes(&automaton->layouts, id);
    if (is_new) {
        struct layout *layout = (struct layout *)notes;
        layout->count = 1, layout->firsts = firsts, layout->cuts = cuts;
        for (uint32_t byte = 0, end; byte < 256; byte = end) {
            end = byte_set_next(terms_byte_set(terms, cuts), byte + 1);
            if (byte_set_has(terms_byte_set(terms, firsts), byte))
                memset(layout->transitions + byte, (int)layout->count++, end - byte);
        }
    }
    return (uint32_t)(notes - automaton->layouts.words);
}

static uint32_t layout_of_items(struct automaton *automaton, const struct item *items, size_t count) {
    struct terms *terms = &automaton->terms;
    if (count == 1) {
        const struct term *term = term_at(terms, items->term);
        return make_layout(automaton, term->firsts, term->cuts);
    }
    struct byte_set firsts = {0}, cuts = {0};
    for (size_t i = 0; i < count; i++) {
        byte_set_join(&firsts, terms_byte_set(terms, term_at(terms, items[i].term)->firsts));
        byte_set_join(&cuts, terms_byte_set(terms, term_at(terms, items[i].term)->cuts));
    }
    uint32_t firsts_id = terms_intern_bytes(terms, &firsts);
    return make_layout(automaton, firsts_id, terms_intern_bytes(terms, &cuts));
}

/* The new words are zero. */
static bool extend_table(struct automaton *automaton, size_t length) {
    if (!ARRAY_RESERVE(automaton->table, automaton->table_capacity, automaton->table_length + length))
        return terms_fail_memory(&automaton->terms);
    memset(automaton->table + automaton->table_length, 0, length * sizeof *automaton->table);
    automaton->table_length += length;
    automaton->terms.bytes += length * sizeof *automaton->table;
    return true;
}

static grammar_state add_to_table(struct automaton *automaton, uint32_t id) {
    const uint32_t *list = pool_list(&automaton->states, id);
    size_t item_count = pool_length(&automaton->states, id) / ITEM_WORDS;
    uint32_t layout = layout_of_items(automaton, (const struct item *)(list + 1), item_count);
    uint32_t count = ((const struct layout *)(automaton->layouts.words + layout))->count;
    grammar_state state = (grammar_state)automaton->table_length;
    if (!terms_spend(&automaton->terms, 2) || !extend_table(automaton, STATE_TRANSITIONS + count))
        return GRAMMAR_REJECTED;
    uint32_t *words = automaton->table + state;
    words[STATE_LAYOUT] = layout, words[STATE_ITEMS] = id, words[STATE_ACCEPTS] = list[0];
    for (uint32_t i = 1; i < count; i++) words[STATE_TRANSITIONS + i] = TRANSITION_UNKNOWN;
    return *pool_notes(&automaton->states, id) = state;
}

/* Sorts the items on the stack, and joins those that differ only in their terms. Returns the words left. */
static size_t merge_items(struct terms *terms, size_t start) {
    size_t count = sort_records(terms->stack + start, (terms->height - start) / ITEM_WORDS, ITEM_WORDS);
    size_t kept = start, end = terms->height = start + count * ITEM_WORDS;
    for (size_t at = start; at < end; kept += ITEM_WORDS) {
        struct item item = item_at(terms->stack + at), next;
        for (;
             at < end && (next = item_at(terms->stack + at), next.row == item.row && next.rule == item.rule);
             at += ITEM_WORDS)
            terms_push(terms, &next.term, 1);
        item.term = term_choice(terms, end);
        memcpy(terms->stack + kept, &item, sizeof item);
    }
    return kept - start;
}

grammar_state automaton_make_state(struct automaton *automaton, size_t height, bool accepts) {
    struct terms *terms = &automaton->terms;
    size_t length = terms_spend(terms, terms->height - height) ? merge_items(terms, height + 1) : 0;
    terms->height = height;
    if (terms_failed(terms) || (length == 0 && !accepts)) return GRAMMAR_REJECTED;
    terms->stack[height] = accepts;
    bool is_new;
    uint32_t id = terms_intern(terms, &automaton->states, terms->stack + height, length + 1, &is_new);
    if (terms_failed(terms)) return GRAMMAR_REJECTED;
    return is_new ? add_to_table(automaton, id) : *pool_notes(&automaton->states, id);
}

uint32_t automaton_make_row(struct automaton *automaton, size_t height) {
    struct terms *terms = &automaton->terms;
    size_t count = (terms->height - height) / CALLER_WORDS;
    terms->height = height;
    if (count == 0 || !terms_spend(terms, 2 * count)) return ROW_ROOT;
    count = sort_records(terms->stack + height, count, CALLER_WORDS);
    bool is_new;
    return terms_intern(terms, &automaton->rows, terms->stack + height, count * CALLER_WORDS, &is_new);
}

/* ---- Earley's closure ---- */

/* Those that wait for the item's rule. */
static size_t find_callers(const struct automaton *automaton, struct item item, const struct caller **found) {
    const struct caller *callers = (const struct caller *)pool_list(&automaton->rows, item.row);
    size_t count = pool_length(&automaton->rows, item.row) / CALLER_WORDS, low = 0, high = count;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (callers[middle].callee < item.rule)
            low = middle + 1;
        else
            high = middle;
    }
    while (high < count && callers[high].callee == item.rule) high++;
    *found = callers + low;
    return high - low;
}

static struct item placed_in(struct item item, uint32_t row) {
    if (item.row == ROW_SELF) item.row = row;
    return item;
}

static void schedule(struct automaton *automaton, struct item item) {
    bool is_new;
    uint32_t words[] = {item.row, item.rule, item.term};
    if (terms_spend(&automaton->terms, 1) &&
        pool_add(&automaton->agenda, words, ITEM_WORDS, &is_new) == POOL_NONE)
        terms_fail_memory(&automaton->terms);
}

static void complete(struct automaton *automaton, struct item item) {
    const struct caller *callers;
    for (size_t i = find_callers(automaton, item, &callers); i-- > 0;)
        schedule(automaton, placed_in(callers[i].after, item.row));
}

/* A call at the end of a body returns straight to the caller's caller, as in Leo's parser. Recursion on the
 * right then takes constant time, and comes back to the same state. */
static struct item skip_tail_calls(struct automaton *automaton, struct item item) {
    const struct caller *callers;
    while (item.term == TERM_EMPTY && item.row != ROW_SELF && find_callers(automaton, item, &callers) == 1 &&
           terms_spend(&automaton->terms, 1))
        item = placed_in(callers->after, item.row);
    return item;
}

/* Leaves a caller on the stack for each rule that the item calls. */
static void predict(struct automaton *automaton, struct item item) {
    struct terms *terms = &automaton->terms;
    uint32_t calls = term_at(terms, item.term)->calls;
    for (uint32_t i = 0; i < pool_length(&terms->rule_sets, calls) && !terms_failed(terms); i++) {
        uint32_t callee = pool_list(&terms->rule_sets, calls)[i];
        struct item after = {item.row, item.rule, term_derive(terms, item.term, SYMBOL_FIRST_RULE + callee)};
        after = skip_tail_calls(automaton, after);
        terms_push(terms, (uint32_t[]){callee, after.row, after.rule, after.term}, CALLER_WORDS);
        schedule(automaton, (struct item){ROW_SELF, callee, automaton->grammar->bodies[callee]});
    }
}

/* Works through the agenda and empties it. */
static grammar_state close_agenda(struct automaton *automaton) {
    struct terms *terms = &automaton->terms;
    size_t height = terms->height;
    bool accepts = false;
    for (uint32_t i = 0; i < automaton->agenda.end && !terms_failed(terms); i++) {
        struct item item = item_at(pool_list(&automaton->agenda, i));
        if (item.row != ROW_SELF && term_is_nullable(terms, item.term)) {
            accepts |= item.row == ROW_ROOT;
            complete(automaton, item);
        }
        predict(automaton, item);
    }
    uint32_t row = automaton_make_row(automaton, height);
    terms_push(terms, (uint32_t[]){0}, 1);
    for (uint32_t i = 0; i < automaton->agenda.end; i++) {
        struct item item = item_at(pool_list(&automaton->agenda, i));
        if (term_at(terms, item.term)->firsts) push_item(terms, placed_in(item, row));
    }
    pool_clear(&automaton->agenda);
    return automaton_make_state(automaton, height, accepts);
}

grammar_state automaton_start(struct automaton *automaton, uint32_t term) {
    schedule(automaton, (struct item){ROW_ROOT, 0, term});
    return close_agenda(automaton);
}

grammar_state automaton_explore(struct automaton *automaton, grammar_state state, uint8_t byte) {
    const struct item *items;
    for (size_t i = automaton_items(automaton, state, &items); i-- > 0;) {
        struct item item = {items[i].row, items[i].rule, term_derive(&automaton->terms, items[i].term, byte)};
        if (item.term != TERM_NOTHING) schedule(automaton, item);
    }
    grammar_state next = close_agenda(automaton);
    return automaton->table[automaton_transition(automaton, state, byte)] = next;
}

void automaton_init(struct automaton *automaton, const struct grammar *grammar) {
    *automaton = (struct automaton){.grammar = grammar,
                                    .states.note_words = 1,
                                    .layouts.note_words = sizeof(struct layout) / sizeof(uint32_t)};
    terms_init(&automaton->terms, &grammar->terms, &limits);
    bool is_new;
    terms_intern(&automaton->terms, &automaton->rows, (uint32_t[]){0}, 0, &is_new); /* ROW_ROOT */
    make_layout(automaton, 0, 0);                                                   /* of the dead ends */
    extend_table(automaton, FIRST_STATE);
}

void automaton_free(struct automaton *automaton) {
    terms_free(&automaton->terms);
    pool_free(&automaton->rows);
    pool_free(&automaton->states);
    pool_free(&automaton->layouts);
    pool_free(&automaton->agenda);
    free(automaton->table);
}
