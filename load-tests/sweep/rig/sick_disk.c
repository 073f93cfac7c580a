// A library for LD_PRELOAD, which makes the C library's calls on some paths fail or hang.
//
// The sweep and the process share the file that SICK_DISK names, so a fault starts and ends while
// the process runs. A file that is open already is judged by the path that /proc gives for it.
//
// No header declares the replaced functions here, since the headers' attributes would let the
// compiler assume that a path is never null.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/fcntl.h>
#include <linux/limits.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>

long syscall(long number, ...);

// sick_disk.py has the same numbers and the same layout.
enum Sickness { SOUND, FAILING, FULL, READ_ONLY, HUNG, OUT_OF_DESCRIPTORS };

struct Control {
    atomic_uint sickness;
    // The calls that have met the sickness.
    atomic_uint struck;
    // The calls on the sick paths, whether or not they have met it.
    atomic_uint seen;
    // The sick files and folders. Each ends with a zero, and an empty one ends the list.
    char paths[];
};

enum { CONTROL_BYTES = 16384 };

// What a call does, as a set of bits. One with none only reads, or closes a file.
enum Use { READS = 0, OPENS = 1, CHANGES = 2, TAKES_ROOM = 4, WRITES = CHANGES | TAKES_ROOM };

static struct Control* control;

__attribute__((constructor)) static void attach(void) {
    int file = syscall(SYS_openat, AT_FDCWD, getenv("SICK_DISK"), O_RDWR);
    control = mmap(NULL, CONTROL_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (control == MAP_FAILED) abort();
    syscall(SYS_close, file);
}

// Whether `path` is sick. A relative one starts at the descriptor `at`, and an empty one names
// that.
static bool is_sick(int at, const char* path) {
    char whole[2 * PATH_MAX];
    if (path[0] != '/') {
        char link[32] = "/proc/self/cwd";
        if (at != AT_FDCWD) snprintf(link, sizeof link, "/proc/self/fd/%d", at);
        long length = syscall(SYS_readlinkat, AT_FDCWD, link, whole, PATH_MAX);
        if (length < 0) return false;
        snprintf(whole + length, PATH_MAX, "/%s", path);
        path = whole;
    }
    for (const char* sick = control->paths; *sick; sick += strlen(sick) + 1) {
        size_t length = strlen(sick);
        if (!strncmp(path, sick, length) && (path[length] == '/' || !path[length])) return true;
    }
    return false;
}

static int error_of(enum Sickness sickness, enum Use use) {
    if (sickness == FAILING) return EIO;
    if (sickness == FULL && use & TAKES_ROOM) return ENOSPC;
    if (sickness == READ_ONLY && use & CHANGES) return EROFS;
    if (sickness == OUT_OF_DESCRIPTORS && use & OPENS) return EMFILE;
    return 0;
}

// Waits out a hang. Then it returns whether the call is to fail, and if so sets errno.
static bool fails(int at, const char* path, enum Use use) {
    if (!control || control->sickness == SOUND || !path || !is_sick(at, path)) return false;
    control->seen++;
    if (control->sickness == HUNG) control->struck++;
    while (control->sickness == HUNG) nanosleep(&(struct timespec){.tv_nsec = 20000000}, NULL);
    int error = error_of(control->sickness, use);
    if (!error) return false;
    control->struck++;
    errno = error;
    return true;
}

static enum Use use_of_open(int at, const char* path, int flags) {
    bool makes_file = flags & O_CREAT && syscall(SYS_faccessat, at, path, 0) != 0;
    if (makes_file || (flags & O_TMPFILE) == O_TMPFILE) return OPENS | WRITES;
    return (flags & O_ACCMODE) == O_RDONLY ? OPENS : OPENS | CHANGES;
}

// Making a folder that exists gives EEXIST on any disk that can be read.
static enum Use use_of_mkdir(const char* path) {
    return syscall(SYS_faccessat, AT_FDCWD, path, 0) == 0 ? READS : WRITES;
}

// Calls the C library's own function.
#define REAL(name, ...)                            \
    ({                                             \
        static __typeof__(&name) real;             \
        if (!real) real = dlsym(RTLD_NEXT, #name); \
        real(__VA_ARGS__);                         \
    })

#define REPLACE(type, name, at, path, use, parameters, ...) \
    type name parameters { return fails(at, path, use) ? -1 : REAL(name, __VA_ARGS__); }

#define ON_FILE(type, name, use, parameters, ...) \
    REPLACE(type, name, file, "", use, parameters, __VA_ARGS__)

#define ON_PATH(name, at, use, parameters, ...) \
    REPLACE(int, name, at, path, use, parameters, __VA_ARGS__)

#define OPEN(name, at, parameters, ...)                               \
    int name parameters {                                             \
        va_list rest;                                                 \
        va_start(rest, flags);                                        \
        int mode = va_arg(rest, int);                                 \
        va_end(rest);                                                 \
        if (fails(at, path, use_of_open(at, path, flags))) return -1; \
        return REAL(name, __VA_ARGS__, mode);                         \
    }

// clang-format off
OPEN(open, AT_FDCWD, (const char* path, int flags, ...), path, flags)
OPEN(open64, AT_FDCWD, (const char* path, int flags, ...), path, flags)
OPEN(openat, at, (int at, const char* path, int flags, ...), at, path, flags)
OPEN(openat64, at, (int at, const char* path, int flags, ...), at, path, flags)

ON_FILE(long, read, READS, (int file, void* to, size_t count), file, to, count)
ON_FILE(long, readv, READS, (int file, const void* to, int count), file, to, count)
ON_FILE(long, pread64, READS, (int file, void* to, size_t count, long at), file, to, count, at)
ON_FILE(long, write, WRITES, (int file, const void* from, size_t count), file, from, count)
ON_FILE(long, writev, WRITES, (int file, const void* from, int count), file, from, count)
ON_FILE(long, pwrite64, WRITES, (int file, const void* from, size_t count, long at),
        file, from, count, at)
ON_FILE(int, fsync, READS, (int file), file)
ON_FILE(int, fdatasync, READS, (int file), file)
ON_FILE(int, ftruncate64, CHANGES, (int file, long length), file, length)
ON_FILE(int, fstat64, READS, (int file, void* to), file, to)
ON_FILE(int, flock, READS, (int file, int how), file, how)

ON_PATH(access, AT_FDCWD, READS, (const char* path, int how), path, how)
ON_PATH(stat64, AT_FDCWD, READS, (const char* path, void* to), path, to)
ON_PATH(lstat64, AT_FDCWD, READS, (const char* path, void* to), path, to)
ON_PATH(fstatat64, at, READS, (int at, const char* path, void* to, int flags), at, path, to, flags)
ON_PATH(statx, at, READS, (int at, const char* path, int flags, unsigned mask, void* to),
        at, path, flags, mask, to)
ON_PATH(mkdir, AT_FDCWD, use_of_mkdir(path), (const char* path, unsigned mode), path, mode)
ON_PATH(rmdir, AT_FDCWD, CHANGES, (const char* path), path)
ON_PATH(unlink, AT_FDCWD, CHANGES, (const char* path), path)
ON_PATH(unlinkat, at, CHANGES, (int at, const char* path, int flags), at, path, flags)
ON_PATH(rename, AT_FDCWD, CHANGES, (const char* from, const char* path), from, path)
ON_PATH(linkat, at, WRITES, (int from_at, const char* from, int at, const char* path, int flags),
        from_at, from, at, path, flags)
// clang-format on

void* opendir(const char* path) {
    return fails(AT_FDCWD, path, OPENS) ? NULL : REAL(opendir, path);
}

// Closing a file may hang, as on NFS. It frees the descriptor whatever the disk's state.
int close(int file) {
    if (control && control->sickness == HUNG) fails(file, "", READS);
    return REAL(close, file);
}
