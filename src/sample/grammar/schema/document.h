/* A schema, read into nodes. Each keyword that combines schemas becomes one of two things:
 *
 *     node->all       nodes that must hold as well: $ref, allOf, and the node made for an enum or an anyOf
 *     node->options   makes the node a choice, which then says nothing else: anyOf, oneOf, nullable
 *
 * Only what the root reaches is read. Neither `all` nor `options` leads back to the node that it left. */
#pragma once

#include "base/arena.h"
#include "base/buffer.h"
#include "sample/grammar/schema/input.h"

enum { SCHEMA_MAX_DEPTH = 128 }; /* of schemas that apply to one value */

enum json_type_bit {
    TYPE_NULL = 1,
    TYPE_BOOLEAN = 2,
    TYPE_INTEGER = 4,
    TYPE_FRACTION = 8, /* a number that is not whole; never without TYPE_INTEGER */
    TYPE_STRING = 16,
    TYPE_ARRAY = 32,
    TYPE_OBJECT = 64,
    TYPE_NUMBER = TYPE_INTEGER | TYPE_FRACTION,
    TYPE_ANY = 127,
};

struct number_bound {
    long double value; /* holds any double and any 64-bit integer; infinite if there is no bound */
    bool exclusive;
};

struct count_range {
    uint32_t min, max;
};

/* The keywords that merge without a look at other schemas. */
struct schema_limits {
    unsigned types;
    bool typed;      /* `type` was given */
    unsigned hinted; /* the types that other keywords speak of */
    struct number_bound low, high;
    struct count_range length, items, properties;
};

extern const struct schema_limits SCHEMA_NO_LIMITS;
void schema_limits_merge(struct schema_limits *limits, const struct schema_limits *other);

struct node_list {
    struct schema_node **nodes;
    size_t count, capacity;
};

struct schema_node {
    json_t *json;
    const struct json_place *place;
    struct schema_node *resource; /* what "#" means here: the root, or the nearest node with an $id */
    bool asserts;                 /* it says something itself, beside `all` */

    struct node_list all, options;
    bool exclusive;        /* the options are a oneOf */
    json_t *discriminator; /* the name of the property that tells them apart, if the schema says */

    struct schema_limits limits;
    json_t *values, *excluded; /* sets of scalars, each under its text */
    json_t *multiple_of, *pattern, *format;

    struct node_list prefix;
    struct schema_node *rest; /* the items after the prefix */
    bool unique;

    json_t *properties, *pattern_properties; /* objects of schemas: see schema_node_of */
    json_t *required, *absent;               /* arrays of names */
    struct schema_node *additional, *names;

    /* Marks of the walks over nodes. */
    bool inside_nullable, visiting, visited;
    uint64_t stamp;
};

struct schema_document {
    struct grammar_builder *builder;
    struct arena arena;
    struct node_list nodes;
    struct schema_node *never; /* the schema `false` */
    json_t *by_address;        /* indexes into `nodes` */
    json_t *owned;             /* JSON that was made here */
};

/* Returns the root, or NULL on failure. Free the document either way. */
struct schema_node *schema_document_read(struct schema_document *document, struct grammar_builder *builder,
                                         json_t *schema, const struct json_place *place);
void schema_document_free(struct schema_document *document);

/* The node of a subschema that has been read. */
struct schema_node *schema_node_of(const struct schema_document *document, const json_t *schema);

/* ---- For the keywords, and for those who add conditions of their own. NULL or false is a failure. ---- */

/* A node that says nothing yet, and has the place of `owner`. */
struct schema_node *schema_node_new(struct schema_document *document, const struct schema_node *owner);

/* The node of a schema that lies at `place`, which is copied, within `owner`. It is read later. */
struct schema_node *schema_node_get(struct schema_document *document, const struct schema_node *owner,
                                    json_t *schema, const struct json_place *place);

/* The node that a $ref names. */
struct schema_node *schema_node_resolve(struct schema_document *document, struct schema_node *owner,
                                        ud_text reference);

const struct json_place *schema_place_keep(struct schema_document *document, struct json_place place);
bool node_list_push(struct schema_document *document, struct node_list *list, struct schema_node *node);

/* Takes over a reference, which may be the NULL of a failed allocation. */
json_t *schema_own(struct schema_document *document, json_t *json);

/* Fills in a node from its JSON. */
bool schema_keywords_read(struct schema_document *document, struct schema_node *node);

/* Fails with a message that names the keyword and the node's place. Returns false. */
bool schema_keyword_reject(struct schema_document *document, ud_status status, const struct schema_node *node,
                           const char *keyword, const char *reason);

/* These append JSON text. Equal values have equal texts, and numbers have no exponent. */
void schema_number_text(long double number, struct buffer *text);
void schema_string_text(ud_text string, struct buffer *text);

/* Whether an array of strings, which may be NULL, holds this one. */
bool schema_names_hold(const json_t *names, ud_text name);

static inline long double schema_number(const json_t *number) {
    return json_is_integer(number) ? (long double)json_integer_value(number) : json_real_value(number);
}
