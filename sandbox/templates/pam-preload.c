/* Preloaded into sshd, so that PAM reads the sandbox's rules and not those in /etc/pam.d. */
#include <stdlib.h>

int pam_start_confdir(const char *service, const char *user, const void *conversation,
                      const char *directory, void **handle);

int pam_start(const char *service, const char *user, const void *conversation, void **handle) {
    return pam_start_confdir("sshd", user, conversation, getenv("SANDBOX_PAM"), handle);
}
