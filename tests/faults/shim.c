/* An LD_PRELOAD library that intercepts a servlet's file operations in its data directory. It writes every change
 * and sync to a trace, from which disk.py computes what survives a power failure, and injects the faults that
 * `ShimControl` in shim.py requests. A change and its trace entry are made under one lock, so their order agrees. */

#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

#define ALIAS(name, as) extern __typeof__(name) name __attribute__((alias(#as)))

static volatile struct {
    int64_t calls_until_kill, free_bytes, syncs_to_fail, rejected_writes, failed_syncs, was_killed;
    char target[32];
} *control;
static const char *data_directory;
static int trace;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

__attribute__((constructor)) static void attach_shim(void) {
    trace = open(getenv("SHIM_TRACE"), O_WRONLY | O_APPEND);
    int control_file = open(getenv("SHIM_CONTROL"), O_RDWR);
    control = mmap(NULL, sizeof *control, PROT_READ | PROT_WRITE, MAP_SHARED, control_file, 0);
    data_directory = getenv("SHIM_DATA_DIRECTORY");
}

/* Resolves `file`, or `name` relative to it, into `path`. Returns whether that is in the data directory. */
static int is_watched(int file, const char *name, char *path) {
    char link[32];
    ssize_t length = 0;
    if (!name || name[0] != '/') {
        snprintf(link, sizeof link, file == AT_FDCWD ? "/proc/self/cwd" : "/proc/self/fd/%d", file);
        if ((length = readlink(link, path, PATH_MAX - 1)) < 0) return 0;
    }
    snprintf(path + length, PATH_MAX - length, "%s%s", length && name ? "/" : "", name ? name : "");
    if (!data_directory || strncmp(path, data_directory, length = strlen(data_directory))) return 0;
    return path[length] == '/' || path[length] == '\0';
}

static int is_target(const char *path) {
    return strstr(path + strlen(data_directory), (const char *)control->target) != NULL;
}

/* Returns whether the file is watched. If so, acquires the lock, which `end_call` releases. */
static int begin_call(int file, const char *name, char *path) {
    if (!is_watched(file, name, path)) return 0;
    pthread_mutex_lock(&lock);
    is_watched(file, name, path); /* It may have been renamed before the lock was acquired. */
    if (control->calls_until_kill > 0 && is_target(path) && --control->calls_until_kill == 0) {
        usleep(3000); /* Lets any response that did not wait for this call be sent. */
        control->was_killed = 1;
        kill(getpid(), SIGKILL);
        for (;;) pause();
    }
    return 1;
}

/* Appends a trace entry unless `kind` is 0, releases the lock, and returns `result`. */
static long end_call(long result, char kind, const char *path, int64_t number, const void *data, size_t size) {
    int error = errno;
    int64_t header[] = {kind, number, strlen(path), size};
    struct iovec parts[] = {{header, sizeof header}, {(void *)path, header[2]}, {(void *)data, size}};
    if (kind && syscall(SYS_writev, trace, parts, 3) != (long)(sizeof header + header[2] + size)) abort();
    pthread_mutex_unlock(&lock);
    errno = error;
    return result;
}

static long end_path_call(long result, char kind, const char *path, const char *new_path) {
    return end_call(result, result < 0 ? 0 : kind, path, 0, new_path, strlen(new_path));
}

static long fail_with_enospc(void) {
    control->rejected_writes++;
    errno = ENOSPC;
    return -1;
}

/* An `offset` of -1 means the file's current position. */
static ssize_t write_traced(int file, const void *data, size_t size, off_t offset) {
    char path[PATH_MAX];
    struct stat status;
    long call = offset < 0 ? SYS_write : SYS_pwrite64;
    if (!begin_call(file, NULL, path)) return syscall(call, file, data, size, offset);
    fstat(file, &status);
    if (offset < 0) offset = fcntl(file, F_GETFL) & O_APPEND ? status.st_size : lseek(file, 0, SEEK_CUR);
    int64_t free_bytes = control->free_bytes, growth = offset + size - status.st_size, allowed_size = size;
    if (free_bytes >= 0 && growth > 0) {
        if (growth > free_bytes) allowed_size -= growth - free_bytes;
        __sync_bool_compare_and_swap(&control->free_bytes, free_bytes, growth > free_bytes ? 0 : free_bytes - growth);
    }
    long written = size && allowed_size <= 0 ? fail_with_enospc() : syscall(call, file, data, allowed_size, offset);
    return end_call(written, written > 0 ? 'w' : 0, path, offset, data, written > 0 ? written : 0);
}

ssize_t write(int file, const void *data, size_t size) { return write_traced(file, data, size, -1); }
ssize_t pwrite(int file, const void *data, size_t size, off_t offset) { return write_traced(file, data, size, offset); }
ALIAS(pwrite64, pwrite);

ssize_t pwritev(int file, const struct iovec *parts, int count, off_t offset) {
    size_t size = 0;
    for (int i = 0; i < count; i++) size += parts[i].iov_len;
    char *buffer = malloc(size), *next = buffer;
    for (int i = 0; i < count; i++) next = mempcpy(next, parts[i].iov_base, parts[i].iov_len);
    ssize_t written = write_traced(file, buffer, size, offset);
    free(buffer);
    return written;
}
ALIAS(pwritev64, pwritev);

ssize_t pwritev64v2(int file, const struct iovec *parts, int count, off_t offset, int flags) {
    return pwritev(file, parts, count, offset);
}

int ftruncate(int file, off_t size) {
    char path[PATH_MAX];
    int is_traced = begin_call(file, NULL, path), result = syscall(SYS_ftruncate, file, size);
    return is_traced ? end_call(result, result < 0 ? 0 : 't', path, size, NULL, 0) : result;
}
ALIAS(ftruncate64, ftruncate);

/* Simulates a sync: it sleeps for 300 microseconds, and covers only the calls traced before it began. */
int fsync(int file) {
    char path[PATH_MAX];
    if (!begin_call(file, NULL, path)) return syscall(SYS_fsync, file);
    off_t trace_position = end_call(lseek(trace, 0, SEEK_END), 0, path, 0, NULL, 0);
    usleep(300);
    if (!begin_call(file, NULL, path)) abort();
    if (control->syncs_to_fail <= 0 || !is_target(path)) return end_call(0, 's', path, trace_position, NULL, 0);
    control->syncs_to_fail--;
    control->failed_syncs++;
    errno = EIO;
    return end_call(-1, 'f', path, trace_position, NULL, 0);
}
ALIAS(fdatasync, fsync);

int open(const char *name, int flags, ...) {
    char path[PATH_MAX];
    va_list arguments;
    va_start(arguments, flags);
    int mode = va_arg(arguments, int);
    va_end(arguments);
    if (!(flags & (O_CREAT | O_TRUNC)) || !begin_call(AT_FDCWD, name, path))
        return syscall(SYS_openat, AT_FDCWD, name, flags, mode);
    int is_new = access(name, F_OK) != 0;
    long file =
        is_new && control->free_bytes == 0 ? fail_with_enospc() : syscall(SYS_openat, AT_FDCWD, name, flags, mode);
    return end_path_call(file, is_new ? 'c' : flags & O_TRUNC ? 't' : 0, path, "");
}
ALIAS(open64, open);

int mkdir(const char *name, mode_t mode) {
    char path[PATH_MAX];
    int is_traced = begin_call(AT_FDCWD, name, path), result = syscall(SYS_mkdirat, AT_FDCWD, name, mode);
    return is_traced ? end_path_call(result, 'd', path, "") : result;
}

int rename(const char *name, const char *new_name) {
    char path[PATH_MAX];
    int is_traced = begin_call(AT_FDCWD, name, path);
    int result = syscall(SYS_renameat2, AT_FDCWD, name, AT_FDCWD, new_name, 0);
    return is_traced ? end_path_call(result, 'r', path, new_name) : result;
}

int unlinkat(int parent, const char *name, int flags) {
    char path[PATH_MAX];
    int is_traced = begin_call(parent, name, path), result = syscall(SYS_unlinkat, parent, name, flags);
    return is_traced ? end_path_call(result, 'u', path, "") : result;
}

int unlink(const char *name) { return unlinkat(AT_FDCWD, name, 0); }
int rmdir(const char *name) { return unlinkat(AT_FDCWD, name, AT_REMOVEDIR); }
int remove(const char *name) { return unlink(name) == 0 ? 0 : errno == EISDIR ? rmdir(name) : -1; }
