/* Decides when the bridge's one thread starts: not before libucs is mapped, since a second
 * thread makes unshare(CLONE_NEWUSER) fail, and with it every rootless container. */
#include "bridge.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

typedef int create_fn(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

/* Set from the constructor on, until the thread has been started. */
static atomic_bool wanted;

static create_fn *real_create(void)
{
    static _Atomic(create_fn *) found;
    if (!found)
        found = (create_fn *)dlsym(RTLD_NEXT, "pthread_create");
    return found;
}

static void start_if_due(void)
{
    int saved = errno;
    if (wanted && ucs_mapped() && atomic_exchange(&wanted, false)) {
        pthread_t thread;
        pthread_attr_t detached;
        sigset_t all, before;
        pthread_attr_init(&detached);
        pthread_attr_setdetachstate(&detached, PTHREAD_CREATE_DETACHED);
        /* The thread inherits the mask, so no signal of the program's ever lands on it. */
        sigfillset(&all);
        sigprocmask(SIG_SETMASK, &all, &before);
        if (real_create()(&thread, &detached, serve, NULL) != 0)
            wanted = true;
        sigprocmask(SIG_SETMASK, &before, NULL);
        pthread_attr_destroy(&detached);
    }
    errno = saved;
}

/* UCX starts a thread before it makes any queue, so a libucs that is loaded late is noticed
 * here. Wrapping dlopen instead would break RUNPATH and $ORIGIN for its callers. */
__attribute__((visibility("default"))) int pthread_create(pthread_t *thread, const pthread_attr_t *attributes,
                                                          void *(*routine)(void *), void *argument)
{
    int error = real_create()(thread, attributes, routine, argument);
    if (!error)
        start_if_due();
    return error;
}

static void in_child(void)
{
    forget_sockets();
    release_tree_in_child();
    wanted = true;
}

__attribute__((constructor)) static void loaded(void)
{
    const char *disabled = getenv("QPWATCH_DISABLE");
    if (!real_create() || (disabled && strcmp(disabled, "1") == 0))
        return;
    wanted = pthread_atfork(hold_tree, release_tree, in_child) == 0;
    start_if_due();
}

__attribute__((destructor)) static void unloaded(void)
{
    wanted = false;
    close_tree();
}
