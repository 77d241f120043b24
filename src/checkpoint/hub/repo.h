/* One model in Hugging Face's cache, laid out as huggingface_hub does it:
 *
 *     models--ORG--NAME/refs/REVISION            the commit that a branch or tag led to
 *                       trees/COMMIT.json        the commit's files, with their sizes and hashes
 *                       snapshots/COMMIT/FILE    a relative link to a blob
 *                       blobs/HASH               a file's bytes; HASH.incomplete until they are checked
 *     .locks/models--ORG--NAME/HASH.lock         held with flock while a blob is written
 *
 * Everything gets its name by a rename, so a reader needs no lock and may have no right to write. */
#pragma once

#include <limits.h>

#include "settings/settings.h"

enum { COMMIT_DIGITS = 40, MAX_ID_PART = 96 };

struct repo {
    const char *id, *revision;
    const struct hub_settings *settings;
    const struct logger *logger;
    char folder_name[2 * MAX_ID_PART + sizeof "models----"];
    char commit[COMMIT_DIGITS + 1]; /* empty until it is known */
};

/* Whether this is NAME or ORG/NAME by the hub's rules. */
bool repo_id_is_valid(const char *id);

/* Whether `text` is exactly so many lower-case hexadecimal digits. It may be NULL. */
bool repo_hash_is_valid(const char *text, size_t digits);

/* Takes a valid id. Sets the commit if the revision is one, or if the cache has a ref for it. */
bool repo_init(struct repo *repo, const char *id, const struct hub_settings *settings,
               const struct logger *logger, ud_error *error);

/* A path below the model's folder. */
bool repo_path(const struct repo *repo, char path[PATH_MAX], ud_error *error, const char *format, ...)
    PRINTF_LIKE(4, 5);

/* Creates the folders that blobs and the commit's snapshot go in. */
bool repo_make_folders(const struct repo *repo, ud_error *error);

/* Replaces a file in one step, creating its folder if need be. */
bool repo_write_file(const char *path, const char *text, ud_error *error);

/* Records that the revision leads to the commit. */
bool repo_write_ref(const struct repo *repo, ud_error *error);

/* Waits for a blob's lock, and returns a descriptor that holds it until it is closed, or -1. */
int repo_lock_blob(const struct repo *repo, const char *hash, const char *name, ud_error *error);

/* Gives a blob its name in the commit's snapshot. */
bool repo_link_blob(const struct repo *repo, const char *hash, const char *name, ud_error *error);

/* Reports that writing to the cache failed with this errno value. */
void repo_set_write_error(ud_error *error, int code, const char *path);
#define FAIL_WRITE(error, code, path) (repo_set_write_error(error, code, path), false)

#define CHOOSE_ANOTHER_CACHE "choose another folder with --download-dir or HF_HOME"
