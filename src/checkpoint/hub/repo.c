#include "checkpoint/hub/repo.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/cancel.h"
#include "base/file.h"
#include "base/random.h"
#include "checkpoint/hub/progress.h"
#include "checkpoint/shards.h"

#define ID_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-."

static bool is_id_part(const char *part, size_t length) {
    return length >= 1 && length <= MAX_ID_PART && strspn(part, ID_CHARACTERS) == length &&
           !strchr("-.", part[0]) && !strchr("-.", part[length - 1]);
}

bool repo_id_is_valid(const char *id) {
    const char *slash = strchr(id, '/'), *name = slash ? slash + 1 : id;
    return (!slash || is_id_part(id, (size_t)(slash - id))) && is_id_part(name, strlen(name)) &&
           !strstr(id, "--") && !strstr(id, "..") && !name_ends_with(id, ".git");
}

bool repo_hash_is_valid(const char *text, size_t digits) {
    return text && strspn(text, "0123456789abcdef") == digits && !text[digits];
}

static bool check_length(int length, const char *path, ud_error *error) {
    if (length >= 0 && length < PATH_MAX) return true;
    return FAIL(error, UD_ERR_INVALID, "the path %.200s... is longer than %d bytes; " CHOOSE_ANOTHER_CACHE,
                path, PATH_MAX - 1);
}

#define FORMAT_PATH(path, error, ...) check_length(snprintf(path, PATH_MAX, __VA_ARGS__), path, error)

bool repo_path(const struct repo *repo, char path[PATH_MAX], ud_error *error, const char *format, ...) {
    if (!FORMAT_PATH(path, error, "%s/%s/", repo->settings->cache_dir, repo->folder_name)) return false;
    int length = (int)strlen(path);
    va_list arguments;
    va_start(arguments, format);
    length += vsnprintf(path + length, (size_t)(PATH_MAX - length), format, arguments);
    va_end(arguments);
    return check_length(length, path, error);
}

/* A ref that is missing or damaged only means that the hub must be asked. */
static void read_ref(struct repo *repo, const char *path) {
    struct buffer text = {0};
    ud_error ignored;
    if (file_read_text(path, 256, &text, &ignored)) {
        buffer_truncate(&text, strcspn(text.data, " \n"));
        if (repo_hash_is_valid(text.data, COMMIT_DIGITS)) memcpy(repo->commit, text.data, COMMIT_DIGITS);
    }
    buffer_free(&text);
}

bool repo_init(struct repo *repo, const char *id, const struct hub_settings *settings,
               const struct logger *logger, ud_error *error) {
    const char *revision = settings->revision ? settings->revision : "main";
    *repo = (struct repo){.id = id, .revision = revision, .settings = settings, .logger = logger};
    if (!settings->cache_dir)
        return FAIL(error, UD_ERR_INVALID, "there is no home folder to keep %s in; " CHOOSE_ANOTHER_CACHE,
                    id);
    if (!name_stays_inside(revision))
        return FAIL(error, UD_ERR_INVALID, "--revision \"%.200s\" must name a branch, a tag or a commit",
                    revision);

    int first = (int)strcspn(id, "/");
    snprintf(repo->folder_name, sizeof repo->folder_name, "models--%.*s%s%s", first, id,
             id[first] ? "--" : "", id[first] ? id + first + 1 : "");
    char ref[PATH_MAX];
    if (!repo_path(repo, ref, error, "refs/%s", revision)) return false;
    if (repo_hash_is_valid(revision, COMMIT_DIGITS))
        memcpy(repo->commit, revision, COMMIT_DIGITS);
    else
        read_ref(repo, ref);
    return true;
}

void repo_set_write_error(ud_error *error, int code, const char *path) {
    char scratch[128];
    error_set(error, UD_ERR_IO, "cannot write %s: %s; %s" CHOOSE_ANOTHER_CACHE, path,
              strerror_r(code, scratch, sizeof scratch),
              code == ENOSPC || code == EDQUOT ? "free some space, or " : "");
}

/* Creates every folder that is followed by a slash in `path`. */
static bool make_parents(const char *path, ud_error *error) {
    char folder[PATH_MAX];
    for (const char *slash = path; (slash = strchr(slash + 1, '/'));) {
        if (!FORMAT_PATH(folder, error, "%.*s", (int)(slash - path), path)) return false;
        if (!folder_exists(folder) && mkdir(folder, 0777) != 0 && errno != EEXIST)
            return FAIL_WRITE(error, errno, folder);
    }
    return true;
}

static bool prepare_temporary(const char *path, char temporary[PATH_MAX], ud_error *error) {
    return make_parents(path, error) &&
           FORMAT_PATH(temporary, error, "%s.%08" PRIx32 ".tmp", path, (uint32_t)random_entropy());
}

/* Renames the temporary file if it was `written`. Otherwise errno says why it was not. */
static bool finish_temporary(bool written, const char *temporary, const char *path, ud_error *error) {
    if (written && rename(temporary, path) == 0) return true;
    repo_set_write_error(error, errno, path);
    unlink(temporary);
    return false;
}

bool repo_write_file(const char *path, const char *text, ud_error *error) {
    char temporary[PATH_MAX];
    if (!prepare_temporary(path, temporary, error)) return false;
    FILE *file = fopen(temporary, "wxe");
    if (!file) return FAIL_WRITE(error, errno, path);
    bool written = fputs(text, file) >= 0;
    return finish_temporary(fclose(file) == 0 && written, temporary, path, error);
}

bool repo_make_folders(const struct repo *repo, ud_error *error) {
    char path[PATH_MAX];
    return repo_path(repo, path, error, "blobs/") && make_parents(path, error) &&
           repo_path(repo, path, error, "snapshots/%s/", repo->commit) && make_parents(path, error);
}

bool repo_write_ref(const struct repo *repo, ud_error *error) {
    char path[PATH_MAX];
    if (strcmp(repo->revision, repo->commit) == 0) return true;
    return repo_path(repo, path, error, "refs/%s", repo->revision) &&
           repo_write_file(path, repo->commit, error);
}

/* A file system without locks is no reason to fail: see blob.c. */
static void wait_for_lock(const struct repo *repo, int lock, const char *name) {
    if (flock(lock, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) return;
    log_line(repo->logger, progress_level(repo->logger), "waiting for another process to download %s", name);
    while (!is_cancelled(repo->settings->cancelled) && flock(lock, LOCK_EX | LOCK_NB) != 0 &&
           errno == EWOULDBLOCK)
        nap_before_next_check();
}

int repo_lock_blob(const struct repo *repo, const char *hash, const char *name, ud_error *error) {
    char path[PATH_MAX];
    if (!FORMAT_PATH(path, error, "%s/.locks/%s/%s.lock", repo->settings->cache_dir, repo->folder_name,
                     hash) ||
        !make_parents(path, error))
        return -1;
    for (;;) {
        int lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0664);
        if (lock < 0 && errno == EACCES && file_exists(path)) lock = open(path, O_RDONLY | O_CLOEXEC);
        if (lock < 0) {
            repo_set_write_error(error, errno, path);
            return -1;
        }
        wait_for_lock(repo, lock, name);
        bool is_there;
        if (!check_not_cancelled(repo->settings->cancelled, error) || !path_find(path, &is_there, error)) {
            close(lock);
            return -1;
        }
        if (is_there) return lock;
        close(lock); /* its last holder removed it, so it would keep nobody out */
    }
}

bool repo_link_blob(const struct repo *repo, const char *hash, const char *name, ud_error *error) {
    char path[PATH_MAX], temporary[PATH_MAX], blob[PATH_MAX];
    if (!repo_path(repo, path, error, "snapshots/%s/%s", repo->commit, name) ||
        !repo_path(repo, blob, error, "blobs/%s", hash) || !prepare_temporary(path, temporary, error))
        return false;

    struct buffer target = {0};
    for (const char *slash = name; (slash = strchr(slash, '/')); slash++)
        buffer_append_string(&target, "../");
    buffer_printf(&target, "../../blobs/%s", hash);
    int code = target.failed ? ENOMEM : symlink(target.data, temporary) == 0 ? 0 : errno;
    buffer_free(&target);

    /* On a file system without links, the snapshot takes the blob itself. */
    if (code == EPERM || code == EOPNOTSUPP) return rename(blob, path) == 0 || FAIL_WRITE(error, errno, path);
    return code ? FAIL_WRITE(error, code, path) : finish_temporary(true, temporary, path, error);
}
