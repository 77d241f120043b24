#include "checkpoint/hub/listing.h"

#include <stdlib.h>
#include <string.h>

#include "base/json_file.h"
#include "base/json_text.h"
#include "checkpoint/shards.h"

enum {
    FORMAT_VERSION = 1,
    SHA1_DIGITS = 40,
    SHA256_DIGITS = 64,
    MAX_REPLY_BYTES = 64 << 20,
    MAX_PAGES = 500
};

#define NOT_A_HUB "check that HF_ENDPOINT leads to a model hub"

static json_t *string_member(const json_t *object, const char *key) {
    json_t *member = json_object_get(object, key);
    return json_is_string(member) ? member : NULL;
}

static const char *string_at(const json_t *object, const char *key) {
    return json_string_value(string_member(object, key));
}

bool listing_find(const json_t *listing, const char *name, struct listed_file *file) {
    const json_t *entry = json_object_get(listing, name);
    const char *sha256 = string_at(entry, "lfs_sha256");
    *file = (struct listed_file){.name = name,
                                 .hash = sha256 ? sha256 : string_at(entry, "blob_id"),
                                 .large = sha256 != NULL,
                                 .size = (uint64_t)json_integer_value(json_object_get(entry, "size"))};
    return entry != NULL;
}

static bool check_entry(const json_t *listing, const char *name, ud_error *error) {
    if (!name_stays_inside(name))
        return FAIL(error, UD_ERR_CORRUPT,
                    "the hub lists \"%.200s\", which is outside the model's folder; " NOT_A_HUB, name);
    struct listed_file file;
    listing_find(listing, name, &file);
    if (!repo_hash_is_valid(file.hash, file.large ? SHA256_DIGITS : SHA1_DIGITS) || file.size > INT64_MAX ||
        !json_is_integer(json_object_get(json_object_get(listing, name), "size")))
        return FAIL(error, UD_ERR_CORRUPT, "the hub lists %.200s without a valid size and hash; " NOT_A_HUB,
                    name);
    return true;
}

json_t *listing_load(const struct repo *repo) {
    char path[PATH_MAX];
    ud_error ignored;
    if (!repo_path(repo, path, &ignored, "trees/%s.json", repo->commit)) return NULL;
    json_t *root = json_file_load(path, &ignored), *listing = json_object_get(root, "files"), *entry;
    bool ok = json_integer_value(json_object_get(root, "format_version")) == FORMAT_VERSION &&
              json_is_object(listing);
    const char *name;
    json_object_foreach(listing, name, entry) {
        ok = ok && check_entry(listing, name, &ignored);
    }
    listing = ok ? json_incref(listing) : NULL;
    json_decref(root);
    return listing;
}

static void save(const struct repo *repo, json_t *listing) {
    json_t *root = json_pack("{s:i, s:O}", "format_version", FORMAT_VERSION, "files", listing);
    char *text = root ? json_print(root, JSON_INDENT(1) | JSON_SORT_KEYS) : NULL;
    char path[PATH_MAX];
    ud_error problem;
    if (text && !(repo_path(repo, path, &problem, "trees/%s.json", repo->commit) &&
                  repo_write_file(path, text, &problem)))
        log_line(repo->logger, LOG_DEBUG, "%s", problem.message);
    free(text);
    json_decref(root);
}

static bool collect(void *context, uint64_t offset, const char *bytes, size_t length, ud_error *error) {
    struct buffer *reply = context;
    buffer_truncate(reply, offset);
    buffer_append(reply, bytes, length);
    return !reply->failed || FAIL_MEMORY(error, "the hub's reply");
}

/* Frees `url`, which may be NULL for want of memory. */
static json_t *get_json(struct client *client, char *url, bool hurried, struct buffer *next_query,
                        ud_error *error) {
    struct buffer reply = {0};
    struct client_request request = {.url = url,
                                     .hurried = hurried,
                                     .size = MAX_REPLY_BYTES,
                                     .write = collect,
                                     .context = &reply,
                                     .next_query = next_query};
    json_t *root = NULL;
    if (url ? client_get(client, &request, error) : FAIL_MEMORY(error, "a request")) {
        json_error_t problem;
        root = json_parse(buffer_string(&reply), request.received, 0, &problem);
        if (!root && !json_blame_size(&problem, "the hub's reply", error))
            error_set(error, UD_ERR_CORRUPT, "the hub's reply is not JSON; " NOT_A_HUB);
    }
    buffer_free(&reply);
    free(url);
    return root;
}

bool listing_resolve_commit(struct client *client, struct repo *repo, ud_error *error) {
    if (repo_hash_is_valid(repo->revision, COMMIT_DIGITS)) return true;
    char *url = client_url(client, "/api/models/*/revision/$", (const char *[]){repo->id, repo->revision});
    json_t *info = get_json(client, url, false, NULL, error);
    if (!info) return false;
    const char *commit = string_at(info, "sha");
    bool ok = repo_hash_is_valid(commit, COMMIT_DIGITS);
    if (ok) memcpy(repo->commit, commit, COMMIT_DIGITS);
    json_decref(info);
    return ok ||
           FAIL(error, UD_ERR_CORRUPT, "the hub names no valid commit for %s; " NOT_A_HUB, repo->revision);
}

static bool add_item(const struct client *client, json_t *item, json_t *listing, ud_error *error) {
    const char *type = string_at(item, "type"), *name = string_at(item, "path");
    if (!type || !name) return FAIL(error, UD_ERR_CORRUPT, "the hub lists a file without a name; " NOT_A_HUB);
    if (strcmp(type, "file") != 0) return true;

    json_t *lfs = json_object_get(item, "lfs");
    const char *sha256 = string_at(lfs, "oid");
    if (sha256 && *sha256 == '*') { /* how the hub hides a hash from those who may not have the file */
        client_set_gated_error(client, error);
        return false;
    }
    /* Not "s*", which leaves out a string that there is no memory for. */
    json_t *entry =
        json_pack("{s:O*, s:O*, s:O*, s:O*, s:O*}", "size", json_object_get(item, "size"), "blob_id",
                  string_member(item, "oid"), "lfs_sha256", string_member(lfs, "oid"), "lfs_size",
                  json_object_get(lfs, "size"), "xet_hash", string_member(item, "xetHash"));
    if (json_object_set_new(listing, name, entry) != 0) return FAIL_MEMORY(error, "a list of files");
    return check_entry(listing, name, error);
}

/* Adds the page that `query` selects, and replaces `query` with that of the next page, or with nothing. */
static bool add_page(struct client *client, const struct repo *repo, bool hurried, struct buffer *query,
                     json_t *listing, ud_error *error) {
    char *base = client_url(client, "/api/models/*/tree/$", (const char *[]){repo->id, repo->commit});
    char *url = base ? string_printf("%s%s", base, buffer_string(query)) : NULL;
    free(base);
    buffer_truncate(query, 0);
    json_t *page = get_json(client, url, hurried, query, error);
    if (!page) return false;

    bool ok =
        json_is_array(page) || FAIL(error, UD_ERR_CORRUPT, "the hub's list of files is no list; " NOT_A_HUB);
    for (size_t i = 0; ok && i < json_array_size(page); i++)
        ok = add_item(client, json_array_get(page, i), listing, error);
    json_decref(page);
    return ok && (!query->failed || FAIL_MEMORY(error, "a request"));
}

json_t *listing_fetch(struct client *client, const struct repo *repo, bool hurried, ud_error *error) {
    struct buffer query = {0};
    buffer_append_string(&query, "?recursive=true&expand=false");
    json_t *listing = json_object();
    bool ok = (listing && !query.failed) || FAIL_MEMORY(error, "a list of files");
    for (int page = 0; ok && query.length; page++)
        ok =
            page < MAX_PAGES
                ? add_page(client, repo, hurried, &query, listing, error)
                : FAIL(error, UD_ERR_UNSUPPORTED,
                       "the list of files has more than %d pages; download the model to a folder", MAX_PAGES);
    buffer_free(&query);
    if (!ok) {
        json_decref(listing);
        return NULL;
    }
    save(repo, listing);
    return listing;
}
