#include "device/work_notes.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void work_refuse(struct work_notes *notes, const char *format, ...) {
    char reason[sizeof notes->failure.message];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    if (!work_failed(notes)) error_set(&notes->failure, UD_ERR_UNSUPPORTED, "%s", reason);
}

bool work_take_failure(struct work_notes *notes, ud_error *error) {
    if (!work_failed(notes)) return true;
    *error = notes->failure;
    if (!notes->broken) notes->failure.status = UD_OK;
    return false;
}

void work_detour(struct work_notes *notes, const char *format, ...) {
    char note[sizeof notes->detour];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(note, sizeof note, format, arguments);
    va_end(arguments);
    const size_t used = strlen(notes->detour);
    if (strstr(notes->detour, note) || used + strlen(note) + sizeof "; " > sizeof notes->detour) return;
    stpcpy(stpcpy(notes->detour + used, used ? "; " : ""), note);
}

struct work_report work_report_of(const struct work_notes *notes) {
    struct work_report report = {.matrix_bytes = notes->matrix_bytes};
    memcpy(report.detour, notes->detour, sizeof report.detour);
    return report;
}

void work_clear(struct work_notes *notes) {
    notes->matrix_bytes = 0;
    notes->detour[0] = '\0';
    if (!notes->broken) notes->failure.status = UD_OK;
}
