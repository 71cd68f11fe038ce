/* Decides when the bridge's one thread starts: not before libucs is mapped, since a second
 * thread makes unshare(CLONE_NEWUSER) fail, and with it every rootless container. */
#include "bridge.h"

#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <strings.h>

typedef int create_fn(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

/* Set from the constructor on, until the thread has been started. */
static atomic_bool wanted;
/* This is a child of fork, with a dead copy of the tree that its parent serves. */
static bool inherited;
/* Its destructor tells that the main thread has ended before the process. */
static pthread_key_t main_thread;

/* What pthread_atfork calls in glibc. Weak, so that a container with musl loads the library and gets no bridge. */
extern int __register_atfork(void (*)(void), void (*)(void), void (*)(void), void *) __attribute__((weak));

static create_fn *real_create(void)
{
    static _Atomic(create_fn *) found;
    if (!found)
        found = (create_fn *)dlsym(RTLD_NEXT, "pthread_create");
    return found;
}

/* `routine` is that of the thread which the program has just started. */
static void start_if_due(const void *routine)
{
    int saved = errno;
    if (wanted && (inherited ? is_in_ucs(routine) : ucs_mapped()) && atomic_exchange(&wanted, false)) {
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
        start_if_due((const void *)routine);
    return error;
}

static void in_child(void)
{
    forget_parents_bridge();
    release_tree_in_child();
    pthread_setspecific(main_thread, &main_thread);
    inherited |= !atomic_exchange(&wanted, true);
}

static bool opts_out(void)
{
    static const char *const yes[] = {"1", "y", "yes", "true", "on"};
    const char *value = getenv("QPWATCH_DISABLE");
    for (size_t i = 0; value && i < sizeof yes / sizeof *yes; i++)
        if (strcasecmp(value, yes[i]) == 0)
            return true;
    return false;
}

__attribute__((constructor)) static void loaded(void)
{
    if (!real_create() || !__register_atfork || opts_out() || pthread_key_create(&main_thread, outlive_no_thread) != 0)
        return;
    pthread_setspecific(main_thread, &main_thread);
    wanted = __register_atfork(hold_tree, release_tree, in_child, NULL) == 0;
    start_if_due(NULL);
}

__attribute__((destructor)) static void unloaded(void)
{
    wanted = false;
    close_tree();
}
