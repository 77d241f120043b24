/* The C library's functions that can be made to fail. Each passes on to the next definition, which is a
 * sanitizer's if there is one. */
#undef _FORTIFY_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdio_ext.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "injector.h"

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name): the C library's names are reserved

#define CALLER __builtin_return_address(0)
#define FAILS(kind) must_fail(kind, __func__, CALLER)
#define COUNTS (control && module_of(CALLER))
#define IS_OURS (control && module_of(CALLER) == PROGRAM) /* PCRE2 keeps a mapping for good */
#define NEXT(name)                                                                                           \
    ({                                                                                                       \
        static void *_Atomic next;                                                                           \
        if (!next) next = dlsym(RTLD_NEXT, #name);                                                           \
        (__typeof__(&(name)))next;                                                                           \
    })

/* ---- Memory and threads ---- */

static void *held(void *block, bool counts) {
    if (block && counts) blocks_add(block);
    return block;
}

#define ALLOCATE(call) (FAILS(ALLOCATION) ? NULL : held(call, COUNTS))

void *malloc(size_t size) {
    return ALLOCATE(NEXT(malloc)(size));
}

void *calloc(size_t count, size_t size) {
    return ALLOCATE(NEXT(calloc)(count, size));
}

void *aligned_alloc(size_t alignment, size_t size) {
    return ALLOCATE(NEXT(aligned_alloc)(alignment, size));
}

char *strdup(const char *text) {
    return ALLOCATE(NEXT(strdup)(text));
}

char *strndup(const char *text, size_t most) {
    return ALLOCATE(NEXT(strndup)(text, most));
}

void *realloc(void *block, size_t size) {
    if (FAILS(ALLOCATION)) return NULL;
    if (block && control) blocks_remove(block);
    return held(NEXT(realloc)(block, size), COUNTS);
}

void free(void *block) {
    /* dlsym frees its last error message, and a sanitizer's start leaves one. */
    static _Thread_local volatile bool looking_up;
    if (!block || looking_up) return;
    looking_up = true;
    void (*const next_free)(void *) = NEXT(free);
    looking_up = false;
    if (control) blocks_remove(block);
    next_free(block);
}

void *mmap(void *address, size_t size, int protection, int flags, int file, off_t offset) {
    if (FAILS(ALLOCATION)) return MAP_FAILED;
    void *start = NEXT(mmap)(address, size, protection, flags, file, offset);
    if (start != MAP_FAILED && IS_OURS) control->mapped_bytes += (int64_t)size;
    return start;
}

int munmap(void *start, size_t size) {
    if (IS_OURS) control->mapped_bytes -= (int64_t)size;
    return NEXT(munmap)(start, size);
}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*start)(void *),
                   void *context) {
    const int code = FAILS(ALLOCATION) ? EAGAIN : NEXT(pthread_create)(thread, attributes, start, context);
    if (code == 0 && COUNTS) control->threads++;
    return code;
}

int pthread_join(pthread_t thread, void **result) {
    if (COUNTS) control->threads--;
    return NEXT(pthread_join)(thread, result);
}

int pthread_detach(pthread_t thread) {
    if (COUNTS) control->threads--;
    return NEXT(pthread_detach)(thread);
}

/* ---- Files ---- */

#define WRAP(kind, failure, type, name, parameters, ...)                                                     \
    type name parameters {                                                                                   \
        return FAILS(kind) ? (failure) : NEXT(name)(__VA_ARGS__);                                            \
    }

static size_t spoil(FILE *stream) {
    stream->_flags |= _IO_ERR_SEEN;
    return 0;
}

/* A write to a full disk first takes what fits. */
static ssize_t fill_up(int file, const void *bytes, size_t size, off_t offset) {
    if (NEXT(pwrite)(file, bytes, size / 2, offset) >= 0) errno = ENOSPC;
    return -1;
}

/* What was buffered is lost. */
static int lose(FILE *stream) {
    __fpurge(stream);
    NEXT(fclose)(stream);
    errno = ENOSPC;
    return EOF;
}

/* clang-format off */
WRAP(READ, -1, ssize_t, read, (int file, void *out, size_t size), file, out, size)
WRAP(READ, -1, ssize_t, pread, (int file, void *out, size_t size, off_t offset), file, out, size, offset)
WRAP(READ, spoil(in), size_t, fread, (void *out, size_t size, size_t count, FILE *in), out, size, count, in)
WRAP(READ, -1, int, stat, (const char *path, struct stat *info), path, info)
WRAP(READ, -1, int, lstat, (const char *path, struct stat *info), path, info)
WRAP(READ, -1, int, fstat, (int file, struct stat *info), file, info)
WRAP(READ, NULL, DIR *, opendir, (const char *path), path)
WRAP(READ, NULL, struct dirent *, readdir, (DIR *folder), folder)
WRAP(*mode == 'r' ? READ : WRITE, NULL, FILE *, fopen, (const char *path, const char *mode), path, mode)
WRAP(WRITE, fill_up(file, bytes, size, offset), ssize_t, pwrite,
     (int file, const void *bytes, size_t size, off_t offset), file, bytes, size, offset)
WRAP(WRITE, -1, int, fsync, (int file), file)
WRAP(WRITE, -1, int, fdatasync, (int file), file)
WRAP(WRITE, -1, int, mkdir, (const char *path, mode_t mode), path, mode)
WRAP(WRITE, -1, int, rename, (const char *from, const char *to), from, to)
WRAP(WRITE, -1, int, symlink, (const char *target, const char *path), target, path)
/* clang-format on */

int fclose(FILE *stream) {
    return __fwritable(stream) && FAILS(WRITE) ? lose(stream) : NEXT(fclose)(stream);
}

char *realpath(const char *path, char *out) {
    return FAILS(READ) ? NULL : held(NEXT(realpath)(path, out), !out && COUNTS);
}

int open(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    const mode_t mode = flags & O_CREAT ? va_arg(rest, mode_t) : 0;
    va_end(rest);
    return FAILS(flags & O_CREAT ? WRITE : READ) ? -1 : NEXT(open)(path, flags, mode);
}

// NOLINTEND(readability-inconsistent-declaration-parameter-name)
