/* A chat's tools, tool_choice and parallel_tool_calls. */
#pragma once

#include "server/fields.h"
#include "settings/settings.h"
#include "text/reply/habits.h"

extern const struct field tool_fields[];

struct tool_choice {
    const struct call_form *form; /* the model's, also for a request without tools; NULL if it has none */
    json_t *set;                  /* from tool_set_new; NULL if the reply may call nothing */
    json_t *allowed;              /* the items of `tools` that it may call */
    bool needs_call, one_call;

    /* The field that asks for more than the model would do by itself, so needs a constraint; or NULL. */
    const char *demand;
};

/* Free the choice also if this fails. */
bool tool_choice_read(struct tool_choice *choice, const json_t *body, const struct chat_habits *habits,
                      const struct settings *settings, ud_error *error);
void tool_choice_free(struct tool_choice *choice);
