#include "cli/ocr/journal.h"

#include <errno.h>
#include <stdlib.h>
#include <unistd.h>

#include "base/file.h"
#include "base/json_text.h"

static bool read_lines(struct journal *journal, FILE *file, json_t *entries, ud_error *error) {
    char *line = NULL;
    size_t capacity = 0;
    for (ssize_t length; (length = getline(&line, &capacity, file)) > 0 && line[length - 1] == '\n';) {
        if (json_array_append_new(entries, json_parse(line, length, JSON_ALLOW_NUL, NULL)) != 0) break;
        journal->kept += length;
    }
    free(line);
    return !ferror(file) || FAIL_ERRNO(error, errno, "cannot read %s", journal->path);
}

json_t *journal_read(struct journal *journal, ud_error *error) {
    FILE *file = fopen(journal->path, "rbe");
    const bool opened = file || errno == ENOENT || FAIL_ERRNO(error, errno, "cannot open %s", journal->path);
    json_t *entries = json_array();
    const bool read = opened && (entries || FAIL_MEMORY(error, journal->path)) &&
                      (!file || read_lines(journal, file, entries, error));
    if (file) fclose(file);
    if (read) return entries;
    json_decref(entries);
    return NULL;
}

static bool write_line(FILE *file, const json_t *entry) {
    return json_dumpf(entry, file, JSON_COMPACT) == 0 && fputc('\n', file) != EOF;
}

bool journal_append(struct journal *journal, const json_t *entry, ud_error *error) {
    FILE *file = fopen(journal->path, "abe");
    const bool written = file && ftruncate(fileno(file), (off_t)journal->kept) == 0 &&
                         (journal->kept || write_line(file, journal->header)) && write_line(file, entry) &&
                         fflush(file) == 0;
    if (written)
        journal->kept = (size_t)lseek(fileno(file), 0, SEEK_END);
    else
        error_set_errno(error, errno, "cannot write %s", journal->path);
    if (file) fclose(file);
    return written;
}

void journal_free(struct journal *journal) {
    free(journal->path);
    json_decref(journal->header);
}
