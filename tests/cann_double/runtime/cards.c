#include "runtime/cards.h"

#include "runtime/queue.h"
#include "runtime/settings.h"

#include <stdio.h>
#include <string.h>

static enum { BEFORE_INIT, INITIALIZED, FINALIZED } phase;
static struct card cards[MAX_CARDS];
static int last_set = -1;
static _Thread_local struct card *current;

bool cards_initialized(void) {
    return phase == INITIALIZED;
}

struct card *card_at(int id) {
    require(id >= 0 && id < settings.cards, RT_BAD_DEVICE, "there is no device %d among %d", id,
            settings.cards);
    cards[id].id = id;
    return &cards[id];
}

struct card *card_current(void) {
    require(current && current->references, RT_NO_CONTEXT,
            "this thread has no context: call aclrtSetDevice or aclrtSetCurrentContext on it");
    return current;
}

bool card_takes_faults(void) {
    return settings.faulty_card < 0 || settings.faulty_card == last_set;
}

void card_set_fault(struct card *card, enum status status, const char *message) {
    if (card->fault) return;
    card->fault = status;
    snprintf(card->fault_message, sizeof card->fault_message, "%s", message);
}

API(aclInit, ANY_TIME, (const char *config_path), (config_path)) {
    (void)config_path;
    if (phase == INITIALIZED) fail(ACL_REPEATED_INIT, "it was called before");
    require(phase != FINALIZED || !settings.old_release, ACL_REPEATED_INIT,
            "this release cannot be initialized again after aclFinalize");
    phase = INITIALIZED;
}

API(aclFinalize, ANY_TIME, (void), ()) {
    require(phase == INITIALIZED, ACL_REPEATED_FINALIZE, "there is no aclInit to undo");
    phase = FINALIZED;
}

API(aclsysGetVersionStr, ANY_TIME, (const char *package, char *version), (package, version), .recent = true) {
    enum { VERSION_BYTES = 128 };
    static const char *const packages[] = {"runtime", "opbase", "ops_math", "ops_nn", "ops_transformer"};
    require(package && version, ACL_BAD_PARAMETER, "pkgName and versionStr must not be NULL");
    size_t i = 0;
    while (i < COUNT_OF(packages) && strcmp(package, packages[i]) != 0) i++;
    if (i == COUNT_OF(packages)) fail(ACL_BAD_PARAMETER, "no package is named '%s'", package);
    strncpy(version, "9.1.0", VERSION_BYTES);
}

POINTER_API(aclrtGetSocName, AFTER_INIT, (void), ()) {
    if (!settings.cards) fail(RT_NO_DEVICE, "there is no device");
    return settings.soc_name;
}

API(aclrtGetDeviceCount, AFTER_INIT, (uint32_t * count), (count), .refusal = RT_NO_DEVICE) {
    require(count, ACL_BAD_PARAMETER, "count is NULL");
    if (!settings.cards) fail(RT_NO_DEVICE, "there is no device");
    *count = settings.cards;
}

API(aclrtSetDevice, AFTER_INIT, (int32_t id), (id)) {
    current = card_at(id);
    last_set = id;
    if (current->references++ == 0) current->default_stream = stream_create(current);
}

API(aclrtResetDevice, AFTER_INIT, (int32_t id), (id)) {
    struct card *card = card_at(id);
    require(card->references, RT_NO_CONTEXT, "device %d is reset more often than it was set", id);
    if (card->references == 1) {
        require(card->fault || !queue_has_work(card), RT_BAD_PARAMETER, "device %d still has queued work",
                id);
        queue_drop_all(card);
        stream_destroy(card->default_stream);
        card->fault = 0;
        card->consistent = false;
    }
    card->references--;
}

API(aclrtGetCurrentContext, AFTER_INIT, (void **context), (context)) {
    require(context, ACL_BAD_PARAMETER, "context is NULL");
    if (!current || !current->references)
        fail(RT_NO_CONTEXT, "this thread has no context"); // a fair question
    *context = current;
}

API(aclrtSetCurrentContext, AFTER_INIT, (void *context), (context)) {
    int id = 0;
    while (id < settings.cards && context != &cards[id]) id++;
    require(id < settings.cards && cards[id].references, RT_NO_CONTEXT, "context is not a live context");
    current = &cards[id];
}

API(aclrtCtxSetSysParamOpt, ON_A_CARD, (int option, int64_t value), (option, value)) {
    enum { STRONG_CONSISTENCY = 2 };
    // A caller cannot tell whether its release has the option but by trying.
    if (option == STRONG_CONSISTENCY && settings.old_release)
        fail(ACL_BAD_PARAMETER, "this release has no option %d", option);
    require(option >= 0 && option <= STRONG_CONSISTENCY, ACL_BAD_PARAMETER, "there is no option %d", option);
    require(value == 0 || value == 1, ACL_BAD_PARAMETER, "value is %" PRId64 ", not 0 or 1", value);
    if (option == STRONG_CONSISTENCY) current->consistent = value;
}
