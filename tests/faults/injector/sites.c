/* Tells calls apart by their stacks, lists them, and picks the one to fail. */
#include <errno.h>
#include <execinfo.h>
#include <link.h>
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "injector.h"

enum { OWN_FRAMES = 4, SLOTS = 2 * MAX_SITES };

static struct module { uintptr_t base, end; } modules[MAX_MODULES];

static _Thread_local const char *stack_start;
static _Thread_local bool unwinding;

static int note_module(struct dl_phdr_info *info, size_t size, void *libraries) {
    (void)size;
    size_t number = modules[PROGRAM].end ? 0 : PROGRAM;
    const char *slash = strrchr(info->dlpi_name, '/'), *name = libraries;
    for (size_t i = PROGRAM + 1; slash && *name && i < MAX_MODULES; i++) {
        const size_t length = strcspn(name, " ");
        if (strncmp(slash + 1, name, length) == 0) number = i;
        name += length + (name[length] == ' ');
    }
    for (int i = 0; number && i < info->dlpi_phnum; i++) {
        const ElfW(Phdr) *segment = &info->dlpi_phdr[i];
        if (segment->p_flags & PF_X)
            modules[number] =
                (struct module){info->dlpi_addr, info->dlpi_addr + segment->p_vaddr + segment->p_memsz};
    }
    return 0;
}

void modules_find(void) {
    void *frame;
    backtrace(&frame, 1); /* its first call loads the unwinder */
    dl_iterate_phdr(note_module, getenv("FAULTS_LIBRARIES"));
}

uint64_t module_of(const void *address) {
    for (size_t i = PROGRAM; i < MAX_MODULES; i++)
        if ((uintptr_t)address >= modules[i].base && (uintptr_t)address < modules[i].end) return i;
    return 0;
}

void stack_begins_at(const void *address) {
    stack_start = address;
}

static uint64_t mix(uint64_t digest, uint64_t word) {
    digest = (digest ^ word) * 0x9E3779B97F4A7C15;
    return digest ^ digest >> 29;
}

static void unwind(struct site *site) {
    void *frames[OWN_FRAMES + MAX_FRAMES];
    unwinding = true;
    const int count = backtrace(frames, OWN_FRAMES + MAX_FRAMES);
    unwinding = false;
    site->digest = site->glance;
    for (int i = 0, kept = 0; i < count && kept < MAX_FRAMES; i++) {
        const uint64_t module = module_of(frames[i]);
        if (!module) continue;
        site->frames[kept] = module << MODULE_SHIFT | ((uintptr_t)frames[i] - modules[module].base);
        site->digest = mix(site->digest, site->frames[kept++]);
    }
}

static void record(const struct site *site) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static uint32_t slots[SLOTS]; /* a site's index plus 1 */
    pthread_mutex_lock(&lock);
    if (control->site_count == 0) memset(slots, 0, sizeof slots);
    size_t at = site->digest % SLOTS;
    while (slots[at] && control->sites[slots[at] - 1].digest != site->digest) at = (at + 1) % SLOTS;
    if (!slots[at]) {
        if (control->site_count == MAX_SITES) abort();
        control->sites[control->site_count++] = *site;
        slots[at] = (uint32_t)control->site_count;
    }
    control->sites[slots[at] - 1].calls++;
    pthread_mutex_unlock(&lock);
}

static bool is_chosen(enum kind kind, const char *function, const void *caller) {
    const uint64_t mode = control->mode;
    const struct site *target = &control->sites[control->target];
    if (mode == IDLE) return false;
    if (mode != RECORD && control->failures) return mode == FAIL_ONWARD && kind == target->kind;

    /* glibc keeps a thread's descriptor where its stack begins. */
    const uintptr_t start = stack_start ? (uintptr_t)stack_start : (uintptr_t)pthread_self();
    const uint64_t glance = mix((uintptr_t)caller, start - (uintptr_t)__builtin_frame_address(0));
    if (mode != RECORD && glance != target->glance) return false;
    struct site site = {.glance = glance, .kind = kind};
    unwind(&site);
    if (mode != RECORD) return site.digest == target->digest && control->calls_to_pass-- == 0;
    strncpy(site.function, function, sizeof site.function - 1);
    record(&site);
    return false;
}

bool must_fail(enum kind kind, const char *function, const void *caller) {
    static const int codes[] = {[ALLOCATION] = ENOMEM, [READ] = EIO, [WRITE] = ENOSPC};
    const uint64_t module = control && !unwinding ? module_of(caller) : 0;
    if (!module || (kind != ALLOCATION && module != PROGRAM) || !is_chosen(kind, function, caller))
        return false;
    control->failures++;
    if (control->mode == KILL) kill(getpid(), SIGKILL);
    errno = codes[kind];
    return true;
}
