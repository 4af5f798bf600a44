/* For LD_PRELOAD. While the file $STALL_FLAG exists, every write and open under $STALL_FOLDER blocks. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

static void stall(const char *path) {
    const char *folder = getenv("STALL_FOLDER");
    while (folder && !strncmp(path, folder, strlen(folder)) && !access(getenv("STALL_FLAG"), F_OK))
        usleep(50000);
}

ssize_t write(int descriptor, const void *bytes, size_t count) {
    char link[64], path[PATH_MAX] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", descriptor);
    if (readlink(link, path, sizeof path - 1) > 0)
        stall(path);
    return syscall(SYS_write, descriptor, bytes, count);
}

int stalling_open(const char *path, int flags, int mode) __asm__("open64");
int stalling_open(const char *path, int flags, int mode) {
    stall(path);
    return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}
