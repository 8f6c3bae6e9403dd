/* Preloaded into scheduler daemons, to give them two settings that they lack. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <netinet/in.h>
#include <pwd.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Listen on loopback, whatever address was asked for. */
int bind(int fd, __CONST_SOCKADDR_ARG any, socklen_t length) {
    const struct sockaddr *address = any.__sockaddr__;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
    if (address && address->sa_family == AF_INET && length >= sizeof v4) {
        memcpy(&v4, address, sizeof v4);
        v4.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
        return syscall(SYS_bind, fd, &v4, sizeof v4);
    }
    if (address && address->sa_family == AF_INET6 && length >= sizeof v6) {
        memcpy(&v6, address, sizeof v6);
        v6.sin6_addr = in6addr_loopback;
        return syscall(SYS_bind, fd, &v6, sizeof v6);
    }
    return syscall(SYS_bind, fd, address, length);
}

/* Give a user the home that the link $SANDBOX_HOMES/<user> names, so jobs never see a real one. */
int getpwnam_r(const char *name, struct passwd *entry, char *buffer, size_t size,
               struct passwd **found) {
    static __thread char home[PATH_MAX];
    char link[PATH_MAX];
    __typeof__(getpwnam_r) *real = dlsym(RTLD_NEXT, "getpwnam_r");
    int error = real(name, entry, buffer, size, found);
    const char *homes = getenv("SANDBOX_HOMES");
    if (!error && *found && homes) {
        snprintf(link, sizeof link, "%s/%s", homes, name);
        ssize_t length = readlink(link, home, sizeof home - 1);
        if (length > 0) {
            home[length] = '\0';
            entry->pw_dir = home;
        }
    }
    return error;
}
