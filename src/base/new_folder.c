#include "base/new_folder.h"

#include <errno.h>
#include <fcntl.h>
#include <ftw.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/random.h"

#define NAME_ANOTHER "name a new or an empty folder"

enum { OPEN_FOLDERS = 8 };

static bool refuse_contents(void *path, const char *name, ud_error *error) {
    (void)name;
    return FAIL(error, UD_ERR_INVALID, "%s exists, and is not empty; " NAME_ANOTHER, (const char *)path);
}

/* A mount cannot be renamed over, and a shell would be left in a folder that is gone. */
static bool is_held(const char *path) {
    struct statx info, current;
    return statx(AT_FDCWD, path, 0, STATX_INO, &info) == 0 &&
           ((info.stx_attributes & STATX_ATTR_MOUNT_ROOT) ||
            (statx(AT_FDCWD, ".", 0, STATX_INO, &current) == 0 && current.stx_ino == info.stx_ino &&
             current.stx_dev_major == info.stx_dev_major && current.stx_dev_minor == info.stx_dev_minor));
}

static bool check_replaceable(char *path, ud_error *error) {
    struct stat info;
    if (stat(path, &info) == 0 ? !S_ISDIR(info.st_mode) : errno == ENOENT)
        return FAIL(error, UD_ERR_INVALID, "%s exists, and is not a folder; " NAME_ANOTHER, path);
    if (!folder_visit(path, refuse_contents, path, error)) return false;
    return !is_held(path) ||
           FAIL(error, UD_ERR_INVALID,
                "%s is a mount point or the current folder; name a new folder inside it", path);
}

/* A link to an empty folder is followed, so that it stays a link. */
static bool settle_path(struct new_folder *folder, const char *path, ud_error *error) {
    size_t length = strlen(path);
    while (length > 1 && path[length - 1] == '/') length--;
    if (!(folder->path = strndup(path, length))) return FAIL_MEMORY(error, "a path");
    if (!path_make_parents(folder->path, error)) return false;
    struct stat info;
    if (lstat(folder->path, &info) != 0)
        return errno == ENOENT || FAIL_ERRNO(error, errno, "cannot make %s", path);
    if (!check_replaceable(folder->path, error)) return false;
    free(folder->path);
    return (folder->path = realpath(path, NULL)) ||
           FAIL_ERRNO(error, errno, "cannot open the folder %s", path);
}

bool new_folder_open(struct new_folder *folder, const char *path, ud_error *error) {
    *folder = (struct new_folder){0};
    if (!settle_path(folder, path, error)) return false;
    char *draft = string_printf("%s.partial-%08x", folder->path, (unsigned)random_entropy());
    if (!draft) return FAIL_MEMORY(error, "a path");
    if (mkdir(draft, 0777) != 0) {
        error_set_errno(error, errno, "cannot make a folder beside %s", path);
        free(draft);
        return false;
    }
    folder->draft = draft;
    return true;
}

/* Some file systems cannot sync a folder, which is no reason to give up. */
static void sync_folder(const char *path) {
    const int descriptor = open(path, O_RDONLY | O_DIRECTORY | O_CLOEXEC);
    if (descriptor < 0) return;
    fsync(descriptor);
    close(descriptor);
}

bool new_folder_publish(struct new_folder *folder, ud_error *error) {
    struct stat replaced;
    if (stat(folder->path, &replaced) == 0 && S_ISDIR(replaced.st_mode))
        chmod(folder->draft, replaced.st_mode);
    sync_folder(folder->draft);
    if (rename(folder->draft, folder->path) != 0)
        return FAIL_ERRNO(error, errno, "cannot make %s", folder->path);
    free(folder->draft);
    folder->draft = NULL;
    return true;
}

static int remove_entry(const char *path, const struct stat *info, int kind, struct FTW *walk) {
    (void)info, (void)kind, (void)walk;
    remove(path);
    return 0;
}

void new_folder_close(struct new_folder *folder) {
    if (folder->draft) nftw(folder->draft, remove_entry, OPEN_FOLDERS, FTW_DEPTH | FTW_PHYS | FTW_MOUNT);
    free(folder->draft);
    free(folder->path);
    *folder = (struct new_folder){0};
}

bool new_file_open(struct new_file *file, const struct new_folder *folder, const char *name,
                   ud_error *error) {
    *file = (struct new_file){path_join(folder->draft, name), -1};
    if (!file->path) return FAIL_MEMORY(error, "a path");
    if (strchr(name, '/') && !path_make_parents(file->path, error)) return false;
    file->descriptor = open(file->path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    return file->descriptor >= 0 || FAIL_ERRNO(error, errno, "cannot make %s", file->path);
}

bool new_file_write(const struct new_file *file, uint64_t offset, const void *bytes, size_t size,
                    ud_error *error) {
    for (size_t done = 0; done < size;) {
        const ssize_t count =
            pwrite(file->descriptor, (const char *)bytes + done, size - done, (off_t)(offset + done));
        if (count < 0 && errno != EINTR) return FAIL_ERRNO(error, errno, "cannot write %s", file->path);
        done += MAX(count, 0);
    }
    return true;
}

bool new_file_close(struct new_file *file, bool written, ud_error *error) {
    if (written && fsync(file->descriptor) != 0)
        written = FAIL_ERRNO(error, errno, "cannot write %s", file->path);
    if (file->descriptor >= 0 && close(file->descriptor) != 0 && written)
        written = FAIL_ERRNO(error, errno, "cannot write %s", file->path);
    free(file->path);
    return written;
}

bool new_folder_put(const struct new_folder *folder, const char *name, const void *bytes, size_t size,
                    ud_error *error) {
    struct new_file file;
    const bool written =
        new_file_open(&file, folder, name, error) && new_file_write(&file, 0, bytes, size, error);
    return new_file_close(&file, written, error);
}

bool new_folder_copy(const struct new_folder *folder, const char *name, const char *source, ud_error *error) {
    FILE *in = fopen(source, "rbe");
    if (!in) return file_fail_to_open(source, error);
    struct new_file file;
    char chunk[1 << 16];
    bool written = new_file_open(&file, folder, name, error);
    for (size_t offset = 0, size = sizeof chunk; written && size == sizeof chunk; offset += size) {
        size = fread(chunk, 1, sizeof chunk, in);
        written = ferror(in) ? FAIL_ERRNO(error, errno, "cannot read %s", source)
                             : new_file_write(&file, offset, chunk, size, error);
    }
    fclose(in);
    return new_file_close(&file, written, error);
}
