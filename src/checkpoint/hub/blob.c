/* Some network file systems grant a lock to everyone. Two writers then do no harm, because bytes are written
 * at their own offsets and a partial file is never shortened, only removed. */
#include "checkpoint/hub/blob.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "checkpoint/shards.h"

struct partial {
    char path[PATH_MAX];
    int descriptor;
    EVP_MD_CTX *digest; /* of the bytes so far */
};

static bool is_whole(const char *path, const struct listed_file *file) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISREG(info.st_mode) &&
           ((uint64_t)info.st_size == file->size ||
            !(name_ends_with(file->name, ".safetensors") || name_ends_with(file->name, ".bin")));
}

bool blob_is_in_snapshot(const struct repo *repo, const struct listed_file *file) {
    char path[PATH_MAX];
    ud_error ignored;
    return repo_path(repo, path, &ignored, "snapshots/%s/%s", repo->commit, file->name) &&
           is_whole(path, file);
}

uint64_t blob_bytes_missing(const struct repo *repo, const struct listed_file *file) {
    char path[PATH_MAX];
    ud_error ignored;
    struct stat info;
    if (blob_is_in_snapshot(repo, file)) return 0;
    if (repo_path(repo, path, &ignored, "blobs/%s", file->hash) && is_whole(path, file)) return 0;
    if (repo_path(repo, path, &ignored, "blobs/%s.incomplete", file->hash) && stat(path, &info) == 0)
        return file->size - MIN(file->size, (uint64_t)info.st_size);
    return file->size;
}

static bool digest_bytes(struct partial *partial, const void *bytes, size_t length, ud_error *error) {
    return EVP_DigestUpdate(partial->digest, bytes, length) ||
           FAIL(error, UD_ERR_INTERNAL, "libcrypto failed to hash");
}

static bool start_digest(struct partial *partial, const struct listed_file *file, ud_error *error) {
    partial->digest = EVP_MD_CTX_new();
    if (!partial->digest ||
        !EVP_DigestInit_ex(partial->digest, file->large ? EVP_sha256() : EVP_sha1(), NULL))
        return FAIL(error, UD_ERR_INTERNAL, "libcrypto offers no %s", file->large ? "SHA-256" : "SHA-1");
    char git_header[32];
    int length = snprintf(git_header, sizeof git_header, "blob %" PRIu64, file->size);
    return file->large || digest_bytes(partial, git_header, (size_t)length + 1, error);
}

/* Opens what an earlier run left, if anything, and hashes it. */
static bool open_partial(struct partial *partial, const struct listed_file *file, uint64_t *held,
                         ud_error *error) {
    partial->descriptor = open(partial->path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (partial->descriptor < 0) return FAIL_WRITE(error, errno, partial->path);
    if (!start_digest(partial, file, error)) return false;
    char chunk[1 << 16];
    for (ssize_t length; (length = read(partial->descriptor, chunk, sizeof chunk));) {
        if (length < 0 && errno == EINTR) continue;
        if (length < 0) return FAIL_ERRNO(error, errno, "cannot read %s", partial->path);
        *held += (uint64_t)length;
        if (*held > file->size)
            return FAIL(error, UD_ERR_CORRUPT, "%s is too long; remove it", partial->path);
        if (!digest_bytes(partial, chunk, (size_t)length, error)) return false;
    }
    return true;
}

static bool write_partial(void *context, uint64_t offset, const char *bytes, size_t length, ud_error *error) {
    struct partial *partial = context;
    for (size_t done = 0; done < length;) {
        ssize_t count = pwrite(partial->descriptor, bytes + done, length - done, (off_t)(offset + done));
        if (count < 0 && errno != EINTR) return FAIL_WRITE(error, errno, partial->path);
        if (count > 0) done += (size_t)count;
    }
    return digest_bytes(partial, bytes, length, error);
}

static bool receive(struct client *client, const struct repo *repo, const struct listed_file *file,
                    struct partial *partial, uint64_t held, ud_error *error) {
    if (held == file->size) return true;
    char *url = client_url(client, "/*/resolve/$/*", (const char *[]){repo->id, repo->commit, file->name});
    if (!url) return FAIL_MEMORY(error, "a request");
    struct progress progress;
    progress_begin(&progress, repo->logger, file->name, held, file->size);
    struct client_request request = {.url = url,
                                     .is_file = true,
                                     .size = file->size,
                                     .received = held,
                                     .write = write_partial,
                                     .context = partial,
                                     .progress = &progress};
    bool ok = client_get(client, &request, error);
    progress_erase(&progress);
    free(url);
    return ok;
}

static bool check_hash(struct partial *partial, const struct listed_file *file, ud_error *error) {
    unsigned char sum[EVP_MAX_MD_SIZE];
    unsigned length;
    if (!EVP_DigestFinal_ex(partial->digest, sum, &length))
        return FAIL(error, UD_ERR_INTERNAL, "libcrypto failed to hash");
    char hash[2 * EVP_MAX_MD_SIZE + 1] = "";
    for (size_t i = 0; i < length; i++) snprintf(hash + 2 * i, 3, "%02x", sum[i]);
    return strcmp(hash, file->hash) == 0 ||
           FAIL(error, UD_ERR_CORRUPT, "what arrived has the hash %s, not %s; " CHECK_ROUTE, hash,
                file->hash);
}

/* The bytes reach the disk before the name does, so that a power cut cannot leave a blob with holes. */
static bool publish(const struct partial *partial, const char *blob, ud_error *error) {
    if (fdatasync(partial->descriptor) != 0 && errno != EINVAL)
        return FAIL_WRITE(error, errno, partial->path);
    return rename(partial->path, blob) == 0 || (errno == ENOENT && file_exists(blob)) ||
           FAIL_WRITE(error, errno, blob);
}

static bool download(struct client *client, const struct repo *repo, const struct listed_file *file,
                     const char *blob, ud_error *error) {
    struct partial partial = {.descriptor = -1};
    uint64_t held = 0;
    bool ok = repo_path(repo, partial.path, error, "blobs/%s.incomplete", file->hash) &&
              open_partial(&partial, file, &held, error) &&
              receive(client, repo, file, &partial, held, error) && check_hash(&partial, file, error) &&
              publish(&partial, blob, error);
    if (!ok && error->status == UD_ERR_CORRUPT) unlink(partial.path);
    if (partial.descriptor >= 0) close(partial.descriptor);
    EVP_MD_CTX_free(partial.digest);
    return ok;
}

static bool fetch_locked(struct client *client, const struct repo *repo, const struct listed_file *file,
                         ud_error *error) {
    if (blob_is_in_snapshot(repo, file)) return true; /* the lock's last holder put it there */
    char blob[PATH_MAX];
    if (!repo_path(repo, blob, error, "blobs/%s", file->hash)) return false;
    bool ok = is_whole(blob, file) || download(client, repo, file, blob, error);
    if (!ok && error->status == UD_ERR_CORRUPT) { /* perhaps only what an earlier run left was bad */
        log_line(repo->logger, LOG_WARNING, "%s is damaged; downloading it again from the start", file->name);
        ok = download(client, repo, file, blob, error);
    }
    return ok && repo_link_blob(repo, file->hash, file->name, error);
}

bool blob_fetch(struct client *client, const struct repo *repo, const struct listed_file *file,
                ud_error *error) {
    if (blob_is_in_snapshot(repo, file)) return true;
    int lock = repo_lock_blob(repo, file->hash, file->name, error);
    bool ok = lock >= 0 && fetch_locked(client, repo, file, error);
    if (lock >= 0) close(lock);
    return ok || FAIL_IN(error, "%s", file->name);
}
