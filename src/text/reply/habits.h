/* What a chat template does with tools, calls and results. Trying it sees through macros and variables,
 * which reading its source would not. */
#pragma once

#include "text/reply/forms.h"

struct chat_template;

struct chat_habits {
    const struct thought_form *thoughts; /* NULL if it knows none */
    const struct call_form *calls;       /* NULL if it has a form that Updraft cannot read */

    bool shows_tools, shows_calls, shows_results;
    bool shows_several_calls;       /* of one message */
    bool shows_thought_beside_text; /* in a message with a call */
    bool needs_short_ids;           /* Mistral's: nine letters and digits */
    bool needs_full_tools;          /* each with a description and parameters */
};

/* `source` is that of the template which serves tools. Fails only when out of memory. */
bool chat_habits_find(const struct chat_template *template, const char *source, struct chat_habits *habits,
                      ud_error *error);

/* The forms in force, for the canonical values of --reasoning-parser and --tool-call-parser. */
const struct thought_form *chat_habits_thoughts(const struct chat_habits *habits, const char *flag);
const struct call_form *chat_habits_calls(const struct chat_habits *habits, const char *flag);
