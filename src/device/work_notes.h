/* What a card's back end remembers of the work that it has queued.
 *
 * The first failure sticks and makes all later work do nothing, so that an operation reads as a plain list of
 * launches. The next read takes it, and reports it. */
#pragma once

#include "device/device.h"

struct work_notes {
    ud_error failure;
    bool broken; /* a fault on the card, after which nothing there can be trusted */
    char detour[sizeof((struct work_report *)0)->detour];
    double matrix_bytes;
};

static inline bool work_failed(const struct work_notes *notes) {
    return notes->failure.status != UD_OK;
}

/* Fails with UD_ERR_UNSUPPORTED, unless there is a failure already. */
void work_refuse(struct work_notes *notes, const char *format, ...) PRINTF_LIKE(2, 3);
/* False if there was one, which is then forgotten unless the card is broken. */
bool work_take_failure(struct work_notes *notes, ud_error *error);

/* Notes, for start-up's list, something that is not done in the direct way. */
void work_detour(struct work_notes *notes, const char *format, ...) PRINTF_LIKE(2, 3);

/* A report that lists no operators. */
struct work_report work_report_of(const struct work_notes *notes);
/* Forgets all but a broken card's failure. */
void work_clear(struct work_notes *notes);
