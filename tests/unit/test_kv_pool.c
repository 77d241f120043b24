/* The pool and its tree against plain models. A slot of the simulated KV store holds a hash of the scope and
 * of all the tokens up to its own, as real KV depends on them all. */
#include <stdlib.h>

#include "cache/kv_pool.h"
#include "unit/dice.h"
#include "unit/unit.h"

enum { HOLDERS = 6, MAX_LENGTH = 24, MAX_PAGE_SIZE = 5, OPERATIONS = 600, ROOMY = OPERATIONS * MAX_LENGTH };

static const struct cache_scope scopes[] = {{{0}}, {{[15] = 1}}};

struct text {
    int scope, length;
    int32_t tokens[MAX_LENGTH];
};

struct holder {
    struct text text; /* its length is what has been computed */
    int32_t pages[MAX_LENGTH];
    struct page_table table;
};

struct world {
    struct dice dice;
    struct kv_pool *pool;
    int pages, page_size;
    struct holder holders[HOLDERS];
    uint64_t store[ROOMY * MAX_PAGE_SIZE];

    struct text published[OPERATIONS]; /* the plain model: a list */
    int published_count, copies;
};

static struct prefix prefix_of(const struct text *text) {
    return (struct prefix){&scopes[text->scope], text->tokens, text->length, NULL, 0};
}

static uint64_t kv_of(const struct text *text, int index) {
    return random_at(index ? kv_of(text, index - 1) : (uint64_t)text->scope, text->tokens[index]);
}

static uint64_t *slot_of(struct world *world, const struct holder *holder, int index) {
    return &world->store[holder->pages[index / world->page_size] * world->page_size +
                         index % world->page_size];
}

static int common_length(const struct text *a, const struct text *b) {
    int at = 0;
    while (a->scope == b->scope && at < MIN(a->length, b->length) && a->tokens[at] == b->tokens[at]) at++;
    return at;
}

/* With few tokens to choose from, texts often run alike. */
static void extend(struct world *world, struct text *text, int count) {
    for (; count > 0 && text->length < MAX_LENGTH; count--)
        text->tokens[text->length++] = roll(&world->dice, 3);
}

static struct text draw_text(struct world *world) {
    struct text text = {.scope = roll(&world->dice, COUNT_OF(scopes))};
    if (world->published_count > 0 && roll(&world->dice, 4)) {
        text = world->published[roll(&world->dice, world->published_count)];
        text.length -= roll(&world->dice, 2) * roll(&world->dice, text.length + 1);
    }
    extend(world, &text, roll(&world->dice, 6));
    return text;
}

/* With room for everything a match is exact. Otherwise all that is sure is the full pages that are held. */
static void check_match(const struct world *world, const struct text *text, int matched) {
    int ever = 0, held = 0;
    for (int i = 0; i < world->published_count; i++)
        ever = MAX(ever, common_length(text, &world->published[i]));
    for (const struct holder *holder = world->holders; holder < world->holders + HOLDERS; holder++) {
        const int full = holder->table.published / world->page_size * world->page_size;
        held = MAX(held, MIN(full, common_length(text, &holder->text)));
    }
    assert_in_range(matched, world->pages == ROOMY ? ever : held, ever);
}

static void attach(struct world *world, struct holder *holder) {
    const struct text text = draw_text(world);
    const struct prefix prefix = prefix_of(&text);
    const struct prefix_match match = kv_pool_match(world->pool, &prefix);
    const int available = kv_pool_available(world->pool);
    const int needed = DIV_UP(match.tokens, world->page_size) - match.held_pages;
    check_match(world, &text, match.tokens);
    if (needed > available) return;

    struct kv_copy copy;
    assert_int_equal(kv_pool_attach(world->pool, &holder->table, &prefix, &copy), match.tokens);
    assert_int_equal(kv_pool_available(world->pool), available - needed);
    memcpy(&world->store[copy.to_slot], &world->store[copy.from_slot], copy.count * sizeof *world->store);
    world->copies += copy.count > 0;
    holder->text = text;
    holder->text.length = match.tokens;
}

static void compute(struct world *world, struct holder *holder) {
    struct text longer = holder->text;
    extend(world, &longer, 1 + roll(&world->dice, 7));
    const bool fits =
        DIV_UP(longer.length, world->page_size) - holder->table.count <= kv_pool_available(world->pool);
    assert_int_equal(kv_pool_grow(world->pool, &holder->table, longer.length), fits);
    if (!fits) return;
    for (int i = holder->text.length; i < longer.length; i++) *slot_of(world, holder, i) = kv_of(&longer, i);
    holder->text = longer;
}

static void publish(struct world *world, struct holder *holder) {
    const struct prefix computed = prefix_of(&holder->text);
    kv_pool_publish(world->pool, &holder->table, &computed);
    world->published[world->published_count++] = holder->text;
}

static void release(struct world *world, struct holder *holder) {
    kv_pool_release(world->pool, &holder->table);
    holder->text.length = 0;
}

static void flush(struct world *world) {
    for (int i = 0; world->pages == ROOMY && i < HOLDERS; i++) release(world, &world->holders[i]);
    kv_pool_flush(world->pool, NULL);
    assert_int_equal(kv_pool_idle(world->pool), 0);
    if (kv_pool_available(world->pool) == world->pages) world->published_count = 0;
}

static void check_world(struct world *world) {
    ud_error error;
    for (const struct holder *holder = world->holders; holder < world->holders + HOLDERS; holder++) {
        kv_pool_audit_table(world->pool, &holder->table);
        for (int i = 0; i < holder->text.length; i++)
            assert_int_equal(*slot_of(world, holder, i), kv_of(&holder->text, i));
    }
    if (!kv_pool_audit(world->pool, &error)) fail_msg("seed %d: %s", (int)world->dice.seed, error.message);
}

static void operate(struct world *world) {
    struct holder *holder = &world->holders[roll(&world->dice, HOLDERS)];
    if (roll(&world->dice, 150) == 0)
        flush(world);
    else if (holder->table.count == 0 && roll(&world->dice, 3))
        attach(world, holder);
    else if (roll(&world->dice, 5) == 0)
        release(world, holder);
    else
        (roll(&world->dice, 2) ? compute : publish)(world, holder);
}

static void agrees_with_a_list_under_random_operations(void **state) {
    int copies = 0;
    ud_error error;
    (void)state;
    for (int seed = 0; seed < 120; seed++) {
        struct world *world = calloc(1, sizeof *world);
        world->dice.seed = seed;
        world->page_size = 1 + seed % MAX_PAGE_SIZE;
        world->pages = ONE_OF(&world->dice, int, 2, 9, 30, ROOMY, ROOMY);
        world->pool = kv_pool_new(world->pages, world->page_size, &error);
        for (int i = 0; i < HOLDERS; i++) world->holders[i].table.pages = world->holders[i].pages;
        for (int i = 0; i < OPERATIONS; i++) {
            operate(world);
            check_world(world);
        }
        for (int i = 0; i < HOLDERS; i++) release(world, &world->holders[i]);
        assert_int_equal(kv_pool_available(world->pool), world->pages);
        copies += world->copies;
        kv_pool_free(world->pool);
        free(world);
    }
    assert_true(copies > 1000);
}

enum { TOPICS = 12, TOPIC_PAGES = 3, PAIR = 2 };

/* Runs a text of full pages from start to end, and returns how many of them were cached. */
static int use_topic(struct kv_pool *pool, int scope, int32_t topic, int pages) {
    const struct text text = {scope, pages * PAIR, {topic}};
    const struct prefix prefix = prefix_of(&text);
    struct page_table table = {.pages = (int32_t[TOPIC_PAGES]){0}};
    struct kv_copy copy;
    const int cached = kv_pool_attach(pool, &table, &prefix, &copy);
    assert_true(kv_pool_grow(pool, &table, text.length));
    kv_pool_publish(pool, &table, &prefix);
    kv_pool_release(pool, &table);
    return cached / PAIR;
}

/* The plain model is the time of each page's last use, or 0. Of one text, the deepest page is oldest. */
static void evicts_the_least_recently_used(void **state) {
    enum { PAGES = 14 };
    int last_use[TOPICS * TOPIC_PAGES] = {0}, cached = 0, now = 0;
    struct dice dice = {1, 0};
    ud_error error;
    struct kv_pool *pool = kv_pool_new(PAGES, PAIR, &error);
    (void)state;
    for (int round = 0; round < 5000; round++) {
        const int topic = roll(&dice, TOPICS), pages = 1 + roll(&dice, TOPIC_PAGES);
        int hits = 0;
        for (int page = pages - 1; page >= 0; page--) {
            hits += last_use[topic * TOPIC_PAGES + page] > 0;
            last_use[topic * TOPIC_PAGES + page] = ++now;
        }
        assert_int_equal(use_topic(pool, 0, topic, pages), hits);
        for (cached += pages - hits; cached > PAGES; cached--) {
            int *oldest = &now;
            for (int *use = last_use; use < last_use + COUNT_OF(last_use); use++)
                if (*use > 0 && *use < *oldest) oldest = use;
            *oldest = 0;
        }
    }
    kv_pool_free(pool);
}

static void copying_from_a_page_counts_as_a_use(void **state) {
    ud_error error;
    struct kv_pool *pool = kv_pool_new(2, PAIR, &error);
    struct page_table table = {.pages = (int32_t[1]){0}};
    struct kv_copy copy;
    (void)state;
    assert_int_equal(use_topic(pool, 0, 1, 1) + use_topic(pool, 0, 2, 1), 0);
    assert_int_equal(
        kv_pool_attach(pool, &table, &(struct prefix){scopes, (int32_t[]){1, 9}, PAIR, NULL, 0}, &copy), 1);
    kv_pool_release(pool, &table);
    assert_int_equal(use_topic(pool, 0, 1, 1), 1);
    assert_int_equal(use_topic(pool, 0, 2, 1), 0);
    kv_pool_free(pool);
}

static void a_flush_of_one_scope_leaves_the_other(void **state) {
    ud_error error;
    struct kv_pool *pool = kv_pool_new(20, PAIR, &error);
    (void)state;
    assert_int_equal(use_topic(pool, 0, 1, 3) + use_topic(pool, 1, 1, 3) + use_topic(pool, 0, 2, 3), 0);
    kv_pool_flush(pool, &scopes[0]);
    assert_int_equal(kv_pool_idle(pool), 3);
    assert_int_equal(use_topic(pool, 1, 1, 3), 3);
    assert_int_equal(use_topic(pool, 0, 1, 3), 0);
    kv_pool_free(pool);
}

static void the_audit_finds_a_lost_table_and_a_doubled_one(void **state) {
    ud_error error;
    struct kv_pool *pool = kv_pool_new(4, PAIR, &error);
    struct page_table table = {.pages = (int32_t[1]){0}};
    (void)state;
    assert_true(kv_pool_grow(pool, &table, 1));
    for (int times = 0; times <= 2; times++) {
        for (int i = 0; i < times; i++) kv_pool_audit_table(pool, &table);
        assert_int_equal(kv_pool_audit(pool, &error), times == 1);
    }
    assert_contains(error.message, "page 0 counts 1 holders but has 2");
    kv_pool_free(pool);
}

static void keys_tell_equal_tokens_apart(void **state) {
    static const int32_t tokens[] = {1, 7, 7, 7, 7, 2, 3};
    static const int64_t red[] = {1, -10, -11, -12, -13},
                         blue[] = {1, -10, -11, -12 - (INT64_C(1) << 40), -13};
    const struct prefix cached = {scopes, tokens, 7, red, 5}, other = {scopes, tokens, 7, blue, 5},
                        text = {scopes, tokens, 7, NULL, 0};
    ud_error error;
    struct kv_pool *pool = kv_pool_new(4, PAIR, &error);
    struct page_table table = {.pages = (int32_t[4]){0}};
    (void)state;
    assert_true(kv_pool_grow(pool, &table, cached.length));
    kv_pool_publish(pool, &table, &cached);
    assert_int_equal(kv_pool_match(pool, &cached).tokens, 7);
    assert_int_equal(kv_pool_match(pool, &other).tokens, 3);
    assert_int_equal(kv_pool_match(pool, &text).tokens, 1);
    assert_true(prefixes_agree(&cached, &other, 3));
    assert_false(prefixes_agree(&cached, &other, 4));
    assert_false(prefixes_agree(&cached, &cached, 8));
    kv_pool_free(pool);
}

static void the_audit_finds_a_broken_tree(void **state) {
    struct arena arena = {0};
    struct page_tree tree;
    ud_error error;
    int reached;
    (void)state;
    assert_true(page_tree_init(&tree, 3, PAIR, &arena, &error));
    page_tree_insert(&tree, 0, &(struct page_key){NO_PAGE, scopes, (int32_t[]){1, 1}, PAIR, NULL, 0});
    page_tree_insert(&tree, 1, &(struct page_key){NO_PAGE, scopes, (int32_t[]){2, 2}, PAIR, NULL, 0});
    page_tree_insert(&tree, 2, &(struct page_key){0, scopes, (int32_t[]){3}, 1, NULL, 0});
    const struct {
        int32_t *field, value;
        const char *complaint;
    } faults[] = {{&tree.nodes[2].parent, 1, "linked wrongly"},
                  {&tree.nodes[2].after, 2, "linked wrongly"},
                  {&tree.nodes[0].token_count, 1, "not full but has children"}};
    for (size_t i = 0; i < COUNT_OF(faults); i++) {
        const int32_t sound = *faults[i].field;
        assert_true(page_tree_audit(&tree, 3, &reached, &error));
        *faults[i].field = faults[i].value;
        assert_false(page_tree_audit(&tree, 3, &reached, &error));
        assert_contains(error.message, faults[i].complaint);
        *faults[i].field = sound;
    }
    tree.keys[0] = 5;
    assert_false(page_tree_audit(&tree, 3, &reached, &error));
    assert_contains(error.message, "out of order");
    arena_free(&arena);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(agrees_with_a_list_under_random_operations),
        cmocka_unit_test(evicts_the_least_recently_used),
        cmocka_unit_test(copying_from_a_page_counts_as_a_use),
        cmocka_unit_test(a_flush_of_one_scope_leaves_the_other),
        cmocka_unit_test(keys_tell_equal_tokens_apart),
        cmocka_unit_test(the_audit_finds_a_lost_table_and_a_doubled_one),
        cmocka_unit_test(the_audit_finds_a_broken_tree),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
