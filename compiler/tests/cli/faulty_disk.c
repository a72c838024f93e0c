/* Preloaded into a pipeline, it breaks one write, sync or rename within the folder FAULT_IN.
 * FAULT_AT counts those from 0. The call fails, or with FAULT_TEARS it is half done as the process dies. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static atomic_long calls;

static int is_due(const char *path) {
    return strstr(path, getenv("FAULT_IN")) && !strstr(path, "status.json") &&
           calls++ == atol(getenv("FAULT_AT"));
}

static int is_due_for(int descriptor) {
    char link[32], path[4096] = {0};
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    return readlink(link, path, sizeof path - 1) > 0 && is_due(path);
}

static int fault(void) {
    REAL(write)(2, "fault\n", 6);
    if (getenv("FAULT_TEARS")) kill(getpid(), SIGKILL);
    errno = ENOSPC;
    return -1;
}

ssize_t write(int descriptor, const void *bytes, size_t length) {
    int due = is_due_for(descriptor);
    ssize_t written = REAL(write)(descriptor, bytes, due ? length / 2 : length);
    return due ? fault() : written;
}

ssize_t pwrite64(int descriptor, const void *bytes, size_t length, off64_t place) {
    int due = is_due_for(descriptor);
    ssize_t written = REAL(pwrite64)(descriptor, bytes, due ? length / 2 : length, place);
    return due ? fault() : written;
}

int fsync(int descriptor) { return is_due_for(descriptor) ? fault() : 0; }

int fdatasync(int descriptor) { return fsync(descriptor); }

int rename(const char *from, const char *to) { return is_due(to) ? fault() : REAL(rename)(from, to); }

int renameat2(int from_folder, const char *from, int to_folder, const char *to, unsigned flags) {
    return is_due(to) ? fault() : REAL(renameat2)(from_folder, from, to_folder, to, flags);
}
