/* A temporary folder for a test's files. */
#pragma once

#include <ftw.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>

#include "base/file.h"
#include "unit/unit.h"

/* The name has a space and an accent, as real ones do. */
static inline char *scratch_new(void) {
    const char *parent = getenv("TMPDIR");
    char *folder = path_join(parent ? parent : P_tmpdir, "updraft tést XXXXXX");
    assert_non_null(mkdtemp(folder));
    return folder;
}

/* Makes the folders on the way, too. */
static inline void scratch_write(const char *folder, const char *name, const char *text) {
    char *path = path_join(folder, name);
    for (char *slash = path + strlen(folder); (slash = strchr(slash + 1, '/')); *slash = '/') {
        *slash = '\0';
        mkdir(path, 0700);
    }
    FILE *file = fopen(path, "we");
    assert_non_null(file);
    assert_true(fputs(text, file) >= 0);
    assert_int_equal(fclose(file), 0);
    free(path);
}

static inline int scratch_remove_entry(const char *path, const struct stat *info, int kind,
                                       struct FTW *walk) {
    (void)info, (void)kind, (void)walk;
    return remove(path);
}

static inline void scratch_free(char *folder) {
    assert_int_equal(nftw(folder, scratch_remove_entry, 8, FTW_DEPTH | FTW_PHYS), 0);
    free(folder);
}

/* As a cmocka fixture, whose state is the folder. */
static inline int scratch_setup(void **state) {
    *state = scratch_new();
    return 0;
}

static inline int scratch_teardown(void **state) {
    scratch_free(*state);
    return 0;
}
