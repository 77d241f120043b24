#include "checkpoint/hub/snapshot.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <sys/statvfs.h>

#include "base/file.h"
#include "checkpoint/gguf/file_names.h"
#include "checkpoint/hub.h"
#include "checkpoint/hub/blob.h"
#include "checkpoint/shards.h"

/* Of a repository's many quantizations, the one that llama.cpp and Ollama take too. */
#define USUAL_TAG "Q4_K_M"

static const struct small_file {
    enum hub_files group;
    const char *pattern;
} small_files[] = {
    {HUB_CONFIG, "config.json"},
    {HUB_CONFIG, "generation_config.json"},
    {HUB_CONFIG, "*processor_config.json"},
    {HUB_WEIGHTS, "quantize_config.json"},
    {HUB_WEIGHTS, "quant_config.json"},
    {HUB_WEIGHTS, "quant_model_description*.json"},
    {HUB_TOKENIZER, "tokenizer.json"},
    {HUB_TOKENIZER, "tokenizer_config.json"},
    {HUB_TOKENIZER, "special_tokens_map.json"},
    {HUB_TOKENIZER, "chat_template.jinja"},
    {HUB_TOKENIZER, "chat_template.json"},
    {HUB_TOKENIZER, "additional_chat_templates/*.jinja"},
};

struct snapshot {
    struct repo *repo;
    struct wanted wanted;
    struct client *client; /* NULL until the hub is needed */
    json_t *listing;       /* of the repo's commit; NULL if unknown */
    json_t *gguf_files;    /* NULL unless a GGUF model was chosen */

    struct listed_file *needed; /* points into the listing */
    size_t needed_count, needed_capacity;
};

static bool snapshot_path(const struct repo *repo, char path[PATH_MAX], ud_error *error) {
    return repo_path(repo, path, error, "snapshots/%s", repo->commit);
}

static bool open_client(struct snapshot *snapshot, ud_error *error) {
    if (!snapshot->client) snapshot->client = client_open(snapshot->repo, error);
    return snapshot->client != NULL;
}

/* ---- What is needed ---- */

static bool is_wanted_small_file(const char *name, unsigned wanted) {
    for (size_t i = 0; i < COUNT_OF(small_files); i++)
        if ((wanted & small_files[i].group) && fnmatch(small_files[i].pattern, name, FNM_PATHNAME) == 0)
            return true;
    return false;
}

static bool need(struct snapshot *snapshot, const char *name, ud_error *error) {
    void *entry = json_object_iter_at(snapshot->listing, name);
    if (!entry)
        return FAIL(error, UD_ERR_NOT_FOUND, "the model has no %.200s; check the name and --revision", name);
    if (!ARRAY_RESERVE(snapshot->needed, snapshot->needed_capacity, snapshot->needed_count + 1))
        return FAIL_MEMORY(error, "a list of files");
    return listing_find(snapshot->listing, json_object_iter_key(entry),
                        &snapshot->needed[snapshot->needed_count++]);
}

static bool need_each(struct snapshot *snapshot, json_t *names, ud_error *error) {
    for (void *at = json_object_iter(names); at; at = json_object_iter_next(names, at))
        if (!need(snapshot, json_object_iter_key(at), error)) return false;
    return true;
}

/* `shards` is NULL if no weights are wanted. */
static bool need_all(struct snapshot *snapshot, json_t *shards, ud_error *error) {
    const char *name;
    json_t *value;
    if ((snapshot->wanted.files & HUB_CONFIG) && !json_object_get(snapshot->listing, "config.json"))
        return FAIL(error, UD_ERR_NOT_FOUND,
                    "the model has no config.json; use a release in transformers' format");
    json_object_foreach(snapshot->listing, name, value) {
        if (is_wanted_small_file(name, snapshot->wanted.files) && !need(snapshot, name, error)) return false;
    }
    return need_each(snapshot, shards, error);
}

/* Whether the plan depends on an index of shards, which is then `*index`. */
static bool needs_index(const struct snapshot *snapshot, struct listed_file *index) {
    const char *name = shards_needed_index(snapshot->listing);
    return (snapshot->wanted.files & HUB_WEIGHTS) && name &&
           !wanted_is_gguf(&snapshot->wanted, snapshot->listing) &&
           listing_find(snapshot->listing, name, index);
}

/* Fills in the needed files, small ones first. Any index must be in the snapshot already. */
static bool plan(struct snapshot *snapshot, ud_error *error) {
    snapshot->needed_count = 0;
    json_decref(snapshot->gguf_files);
    snapshot->gguf_files = NULL;
    if (wanted_is_gguf(&snapshot->wanted, snapshot->listing)) {
        snapshot->gguf_files =
            gguf_choose("the repository", snapshot->listing, snapshot->wanted.tag, USUAL_TAG, error);
        return snapshot->gguf_files && need_each(snapshot, snapshot->gguf_files, error);
    }
    if (!(snapshot->wanted.files & HUB_WEIGHTS)) return need_all(snapshot, NULL, error);
    char folder[PATH_MAX];
    if (!snapshot_path(snapshot->repo, folder, error)) return false;
    json_t *shards = shards_choose("the model", snapshot->listing, folder, error);
    bool ok = shards && need_all(snapshot, shards, error);
    json_decref(shards);
    return ok;
}

/* ---- Using what is cached ---- */

static bool lacks(const char *name, ud_error *error) {
    return FAIL(error, UD_ERR_NOT_FOUND, "the cached copy lacks %.200s", name);
}

static bool check_against_listing(struct snapshot *snapshot, ud_error *error) {
    struct listed_file index;
    if (needs_index(snapshot, &index) && !blob_is_in_snapshot(snapshot->repo, &index))
        return lacks(index.name, error);
    if (!plan(snapshot, error)) return false;
    for (size_t i = 0; i < snapshot->needed_count; i++)
        if (!blob_is_in_snapshot(snapshot->repo, &snapshot->needed[i]))
            return lacks(snapshot->needed[i].name, error);
    return true;
}

static bool check_present(const struct repo *repo, const char *name, ud_error *error) {
    char path[PATH_MAX];
    return repo_path(repo, path, error, "snapshots/%s/%s", repo->commit, name) &&
           (file_exists(path) || lacks(name, error));
}

static bool check_each_present(const struct repo *repo, json_t *names, ud_error *error) {
    for (void *at = json_object_iter(names); at; at = json_object_iter_next(names, at))
        if (!check_present(repo, json_object_iter_key(at), error)) return false;
    return true;
}

static bool check_weights_present(const struct repo *repo, const char *folder, json_t *present,
                                  ud_error *error) {
    json_t *shards = shards_choose("the model", present, folder, error);
    bool ok = shards ? check_each_present(repo, shards, error) : lacks("the weights", error);
    json_decref(shards);
    return ok;
}

/* Without a listing, all that can be seen is whether the model would load. */
static bool check_essentials(struct snapshot *snapshot, const char *folder, json_t *present,
                             ud_error *error) {
    const struct repo *repo = snapshot->repo;
    if (wanted_is_gguf(&snapshot->wanted, present)) {
        snapshot->gguf_files =
            gguf_choose("the cached copy", present, snapshot->wanted.tag, USUAL_TAG, error);
        return snapshot->gguf_files && check_each_present(repo, snapshot->gguf_files, error);
    }
    bool tokenizer_may_come = (snapshot->wanted.files & HUB_TOKENIZER) && !repo->settings->offline;
    return (!(snapshot->wanted.files & HUB_CONFIG) || check_present(repo, "config.json", error)) &&
           (!tokenizer_may_come || check_present(repo, "tokenizer.json", error)) &&
           (!(snapshot->wanted.files & HUB_WEIGHTS) || check_weights_present(repo, folder, present, error));
}

/* A tool that fetches files one by one leaves no listing, and may have skipped one that changes the answers,
 * such as a chat template. The hub is worth one short try. */
static void try_to_fetch_listing(struct snapshot *snapshot) {
    const struct repo *repo = snapshot->repo;
    ud_error problem;
    if (repo->settings->offline) return;
    if (open_client(snapshot, &problem))
        snapshot->listing = listing_fetch(snapshot->client, repo, true, &problem);
    if (!snapshot->listing)
        log_line(repo->logger, LOG_INFO,
                 "using the cached copy of %s without knowing that it is complete: %s", repo->id,
                 problem.message);
}

static bool check_cached(struct snapshot *snapshot, ud_error *error) {
    const struct repo *repo = snapshot->repo;
    char folder[PATH_MAX];
    if (!snapshot_path(repo, folder, error)) return false;
    if (!*repo->commit || !folder_exists(folder))
        return FAIL(error, UD_ERR_NOT_FOUND, "%s has no copy of revision %s", repo->settings->cache_dir,
                    repo->revision);
    snapshot->listing = listing_load(repo);
    if (!snapshot->listing) {
        json_t *present = gguf_list_folder(folder, error);
        bool loadable = present && check_essentials(snapshot, folder, present, error);
        json_decref(present);
        if (!loadable) return false;
        try_to_fetch_listing(snapshot);
    }
    return !snapshot->listing || check_against_listing(snapshot, error);
}

/* ---- Downloading ---- */

static bool check_space(const struct repo *repo, double bytes, ud_error *error) {
    char path[PATH_MAX];
    struct statvfs disk;
    if (!repo_path(repo, path, error, "blobs")) return false;
    if (statvfs(path, &disk) != 0 || disk.f_blocks == 0) return true; /* some file systems do not say */
    double available = (double)disk.f_bavail * (double)disk.f_frsize;
    return bytes <= available ||
           FAIL(error, UD_ERR_IO,
                "it needs %s, but the disk of %s has %s free; free some space, or " CHOOSE_ANOTHER_CACHE,
                progress_size_text(bytes).text, repo->settings->cache_dir,
                progress_size_text(available).text);
}

static bool fetch_needed(struct snapshot *snapshot, ud_error *error) {
    const struct repo *repo = snapshot->repo;
    double bytes = 0;
    for (size_t i = 0; i < snapshot->needed_count; i++)
        bytes += (double)blob_bytes_missing(repo, &snapshot->needed[i]);
    if (!check_space(repo, bytes, error)) return false;
    if (bytes > 0)
        log_line(repo->logger, LOG_INFO, "downloading %s of %s (commit %.8s) to %s",
                 progress_size_text(bytes).text, repo->id, repo->commit, repo->settings->cache_dir);
    for (size_t i = 0; i < snapshot->needed_count; i++)
        if (!blob_fetch(snapshot->client, repo, &snapshot->needed[i], error)) return false;
    return true;
}

static bool download(struct snapshot *snapshot, ud_error *error) {
    struct repo *repo = snapshot->repo;
    if (!open_client(snapshot, error) || !listing_resolve_commit(snapshot->client, repo, error)) return false;
    json_decref(snapshot->listing);
    snapshot->listing = listing_load(repo);
    if (!snapshot->listing) snapshot->listing = listing_fetch(snapshot->client, repo, false, error);
    if (!snapshot->listing || !repo_make_folders(repo, error)) return false;

    struct listed_file index;
    if (needs_index(snapshot, &index) && !blob_fetch(snapshot->client, repo, &index, error)) return false;
    if (!plan(snapshot, error) || !fetch_needed(snapshot, error)) return false;

    /* The ref moves last, so that a failed download leaves an older snapshot in use. */
    ud_error problem;
    if (!repo_write_ref(repo, &problem)) log_line(repo->logger, LOG_WARNING, "%s", problem.message);
    return true;
}

static bool find_result(const struct snapshot *snapshot, char path[PATH_MAX], ud_error *error) {
    const struct repo *repo = snapshot->repo;
    const char *name = json_object_iter_key(json_object_iter(snapshot->gguf_files));
    if (!name) return snapshot_path(repo, path, error);
    log_line(repo->logger, LOG_INFO, "using %s of %s", name, repo->id);
    return repo_path(repo, path, error, "snapshots/%s/%s", repo->commit, name);
}

bool snapshot_obtain(struct repo *repo, const struct wanted *wanted, char path[PATH_MAX], ud_error *error) {
    struct snapshot snapshot = {.repo = repo, .wanted = *wanted};
    ud_error gap;
    bool ok = check_cached(&snapshot, &gap);
    if (!ok && repo->settings->offline)
        error_set(error, gap.status,
                  "%s is not a folder, and HF_HUB_OFFLINE is set: %s; unset it to download the model",
                  repo->id, gap.message);
    else if (!ok)
        ok = download(&snapshot, error) || FAIL_IN(error, "cannot download %s", repo->id);
    ok = ok && find_result(&snapshot, path, error);
    free(snapshot.needed);
    json_decref(snapshot.gguf_files);
    json_decref(snapshot.listing);
    client_close(snapshot.client);
    return ok;
}
