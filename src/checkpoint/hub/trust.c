#include "checkpoint/hub/trust.h"

#include "base/file.h"
#include "base/macros.h"

static const char *const system_bundles[] = {
    "/etc/ssl/certs/ca-certificates.crt",                /* Debian, Ubuntu, Arch */
    "/etc/pki/tls/certs/ca-bundle.crt",                  /* RHEL, openEuler */
    "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", /* Fedora */
    "/etc/ssl/ca-bundle.pem",                            /* openSUSE */
    "/etc/ssl/cert.pem",                                 /* Alpine */
};

/* A libcurl that is too old to tell is taken for one whose bundle is missing. */
static bool has_own_bundle(CURL *curl) {
#if CURL_AT_LEAST_VERSION(7, 84, 0)
    char *path = NULL;
    return curl_easy_getinfo(curl, CURLINFO_CAINFO, &path) == CURLE_OK && (!path || file_exists(path));
#else
    (void)curl;
    return false;
#endif
}

static const char *system_bundle(void) {
    for (size_t i = 0; i < COUNT_OF(system_bundles); i++)
        if (file_exists(system_bundles[i])) return system_bundles[i];
    return NULL;
}

CURLcode trust_apply(CURL *curl, const struct hub_settings *settings) {
    CURLcode code = CURLE_OK;
    /* Even NULL is set in place of a missing bundle, which would keep libcurl from reading the folder. */
    if (settings->ca_file || !has_own_bundle(curl))
        code =
            curl_easy_setopt(curl, CURLOPT_CAINFO, settings->ca_file ? settings->ca_file : system_bundle());
    if (code == CURLE_OK && settings->ca_dir) code = curl_easy_setopt(curl, CURLOPT_CAPATH, settings->ca_dir);
    return code;
}
