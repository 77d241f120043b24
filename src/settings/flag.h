/* A flag is a table row that says how its text becomes a field of some struct. The settings are one such
 * table, and a subcommand may bring another. */
#pragma once

#include <jansson.h>

#include "base/buffer.h"
#include "base/error.h"

/* Beside each, the type of its field. Pointers are owned, and NULL when unset. */
enum flag_type {
    FLAG_SWITCH,   /* bool */
    FLAG_INTEGER,  /* int64_t; may end in k, M, G, T or Ki, Mi, Gi, Ti */
    FLAG_REAL,     /* double */
    FLAG_TEXT,     /* char * */
    FLAG_CHOICE,   /* char *, in its canonical spelling */
    FLAG_JSON,     /* json_t *, an object */
    FLAG_LIST,     /* json_t *, an array of strings: --x a b */
    FLAG_REPEATED, /* json_t *, an array of strings: --x a --x b */
};

enum flag_use {
    FLAG_APPLIED, /* stored in its field */
    FLAG_INERT,   /* checked, noted and without effect */
    FLAG_REFUSED, /* an error unless at its default */
};

struct flag {
    const char *name;
    const char *group; /* its heading in the help; for a refused flag, the feature that is missing */
    enum flag_type type;
    enum flag_use use;
    size_t offset;       /* of its field */
    const char *initial; /* the default, as it would be typed; NULL leaves the field zero */
    const char *aliases; /* separated by spaces */
    const char *choices; /* such as "auto float16=fp16=half": the canonical spelling leads */
    int64_t min, max;    /* both 0: any number */
    bool above_min;      /* min itself is out of range */
    bool may_be_empty;
    bool secret; /* its value is never shown */
    const char *value_name, *help;
};

#define FLAG_FIELD(type, field) .use = FLAG_APPLIED, .offset = offsetof(type, field)

enum { FLAG_MAX_NAME_LENGTH = 80 };

static inline bool flag_is_list(const struct flag *flag) {
    return flag->type == FLAG_LIST || flag->type == FLAG_REPEATED;
}

static inline bool flag_holds_string(const struct flag *flag) {
    return flag->type == FLAG_TEXT || flag->type == FLAG_CHOICE;
}

static inline bool flag_holds_json(const struct flag *flag) {
    return flag->type == FLAG_JSON || flag_is_list(flag);
}

/* A table, and where its values go. */
struct flag_set {
    const struct flag *flags;
    size_t count;
    void *fields;
    json_t *given; /* an object that notes, by name, the values that were set, secrets aside; may be NULL */
};

/* ---- Names (flag_name.c) ---- */

struct flag_match {
    const struct flag_set *set;
    const struct flag *flag;
};

/* Finds a name or alias, else a unique prefix, with '_' read as '-'. The error suggests a near name. */
bool flag_find(const struct flag_set *sets, size_t set_count, const char *name, size_t length,
               struct flag_match *match, ud_error *error);

/* Takes the next word from a list, which may be NULL, and moves past it. Its length is 0 at the end. */
ud_text flag_next_word(const char **list, const char *separators);

/* Finds the word that someone meant to type. Start from {typed}, and offer every candidate. */
struct suggestion {
    ud_text typed, best; /* best.length stays 0 while nothing is near enough */
    size_t distance;
};
void suggestion_offer(struct suggestion *suggestion, ud_text candidate);

/* ---- Values (flag_value.c) ---- */

/* Checks a flag's text and returns its typed value. A list gets this one item. */
json_t *flag_parse(const struct flag *flag, const char *text, ud_error *error);

/* true, yes, on and their opposites, in any case. */
bool flag_parse_truth(const char *text, bool *truth);

/* A finite decimal number, whatever the locale. */
bool flag_parse_real(const char *text, double *real);

/* Appends "a, b or c". */
void flag_describe_choices(const struct flag *flag, struct buffer *text);

/* ---- Fields (flag.c) ---- */

/* Stores the defaults in fields that are zero. */
bool flags_init(const struct flag_set *set, ud_error *error);
void flags_free(const struct flag_set *set);

/* Applies, notes or refuses a value from flag_parse, which stays the caller's. */
bool flag_assign(struct flag_match match, json_t *value, ud_error *error);
bool flag_assign_text(struct flag_match match, const char *text, ud_error *error);

/* The value in force as a new reference: JSON's null if there is none, NULL when out of memory. Text is as it
 * was given, which need not be UTF-8. */
json_t *flag_value(const struct flag_set *set, const struct flag *flag);
