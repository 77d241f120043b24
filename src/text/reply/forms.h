/* How each family of models writes its thoughts and its tool calls. A row drives the parser, the constraint
 * and the calls that are written into a history. Its strings are markers; see marker.h. */
#pragma once

#include "text/reply/marker.h"
#include "text/tokenizer.h"

/* A list of spellings ends with NULL, and its first is the one that is written. */
enum { MAX_SPELLINGS = 3, MAX_WRAPPERS = 10 };

enum call_body {
    BODY_OBJECT, /* the members of a JSON object that holds the name and the arguments, and its last brace */
    BODY_JSON,   /* the name, then the arguments as JSON */
    BODY_TAGS,   /* the name, then <parameter=KEY>VALUE</parameter> for each argument, and </function> */
};

/* A reply's calls are: LEAD OPEN HEAD arguments END, then NEXT HEAD arguments END for each further one, and
 * CLOSE. */
struct call_form {
    const char *parser; /* as --tool-call-parser names it; rows of one name are adjacent */
    const char *sign;   /* in the source of its templates; NULL if only trying one can tell */
    const char *lead;   /* written, but not needed to recognize a call; may be NULL */
    const char *opens[MAX_SPELLINGS], *heads[MAX_SPELLINGS];
    const char *end, *next, *close;
    enum call_body body;
    bool is_bare;   /* the first opening is so common that it counts only at the start of the answer */
    bool is_single; /* these models make one call in a turn */
};

struct thought_form {
    const char *parser; /* as --reasoning-parser names it */
    const char *sign;
    const char *open, *close;
    const char *wrappers[MAX_WRAPPERS]; /* markers around the answer, which are dropped */
    bool starts_open;                   /* what to assume of a reply whose prompt is not known */

    /* For models that put everything in messages: what starts each but the first, and what makes one the
     * answer. Otherwise NULL. */
    const char *next_message, *answer;
};

/* What follows the arguments, before the form's own end. */
static inline const char *call_form_body_end(const struct call_form *form) {
    return form->body == BODY_OBJECT ? "}" : form->body == BODY_TAGS ? "</function>" : "";
}

/* The row for a parser's name, which is `detected` if that has the name. NULL for an unknown name. */
const struct call_form *call_form_named(const char *parser, const struct call_form *detected);
const struct thought_form *thought_form_named(const char *parser);

/* The first row whose sign is in a template's source, or NULL. */
const struct call_form *call_form_signed(const char *source);
const struct thought_form *thought_form_signed(const char *source);

/* All rows, and the rows of one parser, which reads any of them. */
const struct call_form *call_forms(size_t *count);
const struct call_form *call_form_family(const struct call_form *form, size_t *count);

/* Whether a marker holds a special token, which skip_special_tokens would hide. A form may be NULL. */
bool forms_use_special_tokens(const struct thought_form *thought, const struct call_form *call,
                              const struct tokenizer *tokenizer);
