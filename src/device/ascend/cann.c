#include "device/ascend/cann.h"

#include <ctype.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

#include "base/file.h"

#define SOURCE_SET_ENV "source CANN's set_env.sh, or use --device cpu"

enum { MAX_LIBRARIES = 8 };
enum need { ALWAYS, GRAPHS, PEERS, OPTIONAL };

/* clang-format off */
#define X(name, chips, ...) {"aclnn" #name, chips},
const struct operator_facts cann_operators[] = {CANN_OPERATORS(X)};
#undef X

#define X(need, result, name, parameters) {#name, offsetof(struct cann, name), need},
static const struct { const char *name; size_t offset; enum need need; } functions[] = {CANN_FUNCTIONS(X)};
#undef X
/* clang-format on */

static const char *const usual_homes[] = {"/usr/local/Ascend/cann",
                                          "/usr/local/Ascend/ascend-toolkit/latest"};

/* Release 8.5 split the libraries. It still has the old ones, which must not be loaded beside the new. */
static const struct {
    const char *split[3], *whole;
} library_sets[] = {
    {{"libacl_rt.so"}, "libascendcl.so"},
    {{NULL}, "libnnopbase.so"},
    {{"libopapi_math.so", "libopapi_nn.so", "libopapi_transformer.so"}, "libopapi.so"},
};

struct libraries {
    char folder[PATH_MAX];
    void *handles[MAX_LIBRARIES];
    int count;
};

static bool is_installed(const char *folder, const char *name) {
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return file_exists(path);
}

static bool find_folder(struct libraries *libraries, const char *home, ud_error *error) {
    for (size_t i = 0; i < (home ? 1 : COUNT_OF(usual_homes)); i++) {
        snprintf(libraries->folder, sizeof libraries->folder, "%s/lib64", home ? home : usual_homes[i]);
        if (is_installed(libraries->folder, library_sets[0].split[0]) ||
            is_installed(libraries->folder, library_sets[0].whole))
            return true;
    }
    if (home)
        return FAIL(
            error, UD_ERR_NOT_FOUND,
            "CANN was not found: ASCEND_HOME_PATH is set, but %s holds neither %s nor %s; " SOURCE_SET_ENV,
            libraries->folder, library_sets[0].split[0], library_sets[0].whole);
    return FAIL(
        error, UD_ERR_NOT_FOUND,
        "CANN was not found: ASCEND_HOME_PATH is not set, and it is in neither %s nor %s; " SOURCE_SET_ENV,
        usual_homes[0], usual_homes[1]);
}

/* CANN's libraries leave threads and exit handlers behind, so they are never closed. */
static bool open_library(struct cann *cann, struct libraries *libraries, const char *name, ud_error *error) {
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", libraries->folder, name);
    void *handle = dlopen(path, RTLD_LAZY | RTLD_NODELETE);
    if (!handle)
        return FAIL(error, UD_ERR_IO, "cannot load CANN: %s; check the driver, and " SOURCE_SET_ENV,
                    dlerror());
    libraries->handles[libraries->count++] = handle;
    const size_t used = strlen(cann->libraries);
    snprintf(cann->libraries + used, sizeof cann->libraries - used, "%s%s", used ? " " : "", name);
    return true;
}

static bool open_libraries(struct cann *cann, struct libraries *libraries, ud_error *error) {
    for (size_t set = 0; set < COUNT_OF(library_sets); set++) {
        const int before = libraries->count;
        for (size_t i = 0; i < COUNT_OF(library_sets[set].split); i++) {
            const char *name = library_sets[set].split[i];
            if (name && is_installed(libraries->folder, name) && !open_library(cann, libraries, name, error))
                return false;
        }
        if (libraries->count == before && !open_library(cann, libraries, library_sets[set].whole, error))
            return false;
    }
    return true;
}

static bool find_functions(struct cann *cann, const struct libraries *libraries, bool of_hccl,
                           ud_error *error) {
    for (size_t i = 0; i < COUNT_OF(functions); i++) {
        if ((functions[i].need == PEERS) != of_hccl) continue;
        void *symbol = NULL;
        for (int library = 0; !symbol && library < libraries->count; library++)
            symbol = dlsym(libraries->handles[library], functions[i].name);
        memcpy((char *)cann + functions[i].offset, &symbol, sizeof symbol);
        if (!symbol && functions[i].need == GRAPHS) cann->missing_for_graphs = functions[i].name;
        if (!symbol && (functions[i].need == ALWAYS || of_hccl))
            return FAIL(error, UD_ERR_UNSUPPORTED,
                        "the CANN in %s lacks %s, which every release has; install it again",
                        libraries->folder, functions[i].name);
    }
    return true;
}

/* An operator's two phases must come from one library. */
static void find_operator(struct cann *cann, const struct libraries *libraries, enum cann_operator which) {
    char prepare_name[96];
    snprintf(prepare_name, sizeof prepare_name, "%sGetWorkspaceSize", cann_operators[which].name);
    for (int library = 0; !cann->operators[which].prepare && library < libraries->count; library++) {
        void *prepare = dlsym(libraries->handles[library], prepare_name);
        void *run = dlsym(libraries->handles[library], cann_operators[which].name);
        if (!prepare || !run) continue;
        memcpy(&cann->operators[which].prepare, &prepare, sizeof prepare);
        memcpy(&cann->operators[which].run, &run, sizeof run);
    }
}

bool cann_load(struct cann *cann, const char *home, ud_error *error) {
    struct libraries libraries = {0};
    *cann = (struct cann){0};
    if (!find_folder(&libraries, home, error)) return false;
    memcpy(cann->folder, libraries.folder, sizeof cann->folder);
    if (!open_libraries(cann, &libraries, error) || !find_functions(cann, &libraries, false, error))
        return false;
    for (enum cann_operator which = 0; which < OPERATOR_COUNT; which++)
        find_operator(cann, &libraries, which);

    const char *call = "aclInit";
    int code = cann->aclInit(NULL);
    if (code == 0 || code == ACL_ERROR_REPEAT_INITIALIZE) {
        if (!cann->aclsysGetVersionStr || cann->aclsysGetVersionStr("runtime", cann->release) != 0)
            strcpy(cann->release, "before 8.5");
        if (cann->aclGetRecentErrMsg) cann->aclGetRecentErrMsg(); /* reading clears it */
        call = "aclrtGetDeviceCount";
        code = cann->aclrtGetDeviceCount(&cann->cards);
    }
    if (code == 0) return true;
    cann_explain(cann, call, code, UD_ERR_IO, error);
    return FAIL_IN(error, "CANN found no card that it can use (see npu-smi info)");
}

/* From 8.5 on, some of its functions are in a library that it links, where dlsym looks too. */
bool cann_load_hccl(struct cann *cann, ud_error *error) {
    static const char name[] = "libhccl.so";
    struct libraries libraries = {0};
    memcpy(libraries.folder, cann->folder, sizeof libraries.folder);
    if (!is_installed(cann->folder, name))
        return FAIL(error, UD_ERR_NOT_FOUND, "%s has no %s", cann->folder, name);
    return open_library(cann, &libraries, name, error) && find_functions(cann, &libraries, true, error);
}

/* CANN's text runs over several indented lines. */
static void join_lines(char *out, size_t room, const char *text) {
    size_t length = 0;
    for (; *text && length + 1 < room; text++)
        if (!isspace((unsigned char)*text))
            out[length++] = *text;
        else if (length && text[1] && !isspace((unsigned char)text[1]))
            out[length++] = ' ';
    out[length] = '\0';
}

void cann_explain(const struct cann *cann, const char *call, int code, ud_status status, ud_error *error) {
    const bool memory = code == ACL_ERROR_RT_MEMORY_ALLOCATION;
    const char *text = cann->aclGetRecentErrMsg ? cann->aclGetRecentErrMsg() : NULL;
    char line[sizeof error->message];
    join_lines(line, sizeof line, text ? text : "");
    error_set(error, memory ? UD_ERR_MEMORY : status, "%s%s failed with error %d%s%s",
              memory ? "out of device memory: " : "", call, code, line[0] ? ": " : "", line);
}

enum chip cann_chip(const char *name) {
    /* A plain Ascend910B, with no digit after it, is a first-generation part. */
    static const struct {
        const char *prefix;
        enum chip chip;
    } chips[] = {{"Ascend910B1", CHIP_A2}, {"Ascend910B2", CHIP_A2},  {"Ascend910B3", CHIP_A2},
                 {"Ascend910B4", CHIP_A2}, {"Ascend910_93", CHIP_A3}, {"Ascend950", CHIP_950}};
    for (size_t i = 0; i < COUNT_OF(chips); i++)
        if (strncmp(name, chips[i].prefix, strlen(chips[i].prefix)) == 0) return chips[i].chip;
    return 0;
}
