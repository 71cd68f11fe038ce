/* Starts and stops the bridge's one thread. It starts only after UCX has started a thread of its own, since a second
 * thread makes unshare(CLONE_NEWUSER) fail, and with it every rootless container. */
#include "bridge.h"

#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <unistd.h>

/* The default is the limit on the main thread's stack, which HPC sites set to gigabytes. */
enum { STACK_BYTES = 256 << 10 };
enum { STOP_WAIT_MS = 500, CREATE_RETRIES = 20 };

typedef int create_fn(pthread_t *, const pthread_attr_t *, void *(*)(void *), void *);

/* Only the thread that set SWITCHING may start or stop the bridge. Others do not wait for it. */
enum phase { LOADING, OFF, IDLE, SWITCHING, RUNNING };
static _Atomic enum phase phase = LOADING;
/* Another library's constructor has started UCX. */
static atomic_bool due_once_loaded;
/* This is a child of fork, with a dead copy of the tree that its parent serves. */
static bool inherited;
static bool logs_peers;
static pthread_t bridge;
static pid_t bridge_process;
/* Its destructor tells that the main thread has ended before the process. */
static pthread_key_t main_thread;
/* glibc takes a thread's thread-local storage out of its stack. This gives the least stack that has room for it. */
static size_t (*least_stack)(const pthread_attr_t *);

/* What pthread_atfork calls in glibc. Weak, so that a container with musl loads the library and gets no bridge. */
extern int __register_atfork(void (*)(void), void (*)(void), void (*)(void), void *) __attribute__((weak));

static create_fn *real_create(void)
{
    static _Atomic(create_fn *) found;
    if (!found)
        found = (create_fn *)dlsym(RTLD_NEXT, "pthread_create");
    return found;
}

static bool begin_switch(enum phase from)
{
    return atomic_compare_exchange_strong(&phase, &from, SWITCHING);
}

static bool create_thread(void)
{
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_BYTES + (least_stack ? least_stack(&attributes) : 0));
    /* The thread inherits the mask, so no signal of the program's ever lands on it. */
    sigset_t all, before;
    sigfillset(&all);
    sigprocmask(SIG_SETMASK, &all, &before);
    bool created = real_create()(&bridge, &attributes, serve, NULL) == 0;
    sigprocmask(SIG_SETMASK, &before, NULL);
    pthread_attr_destroy(&attributes);
    return created;
}

static void start_bridge(void)
{
    if (!begin_switch(IDLE))
        return;
    prepare_to_serve();
    bridge_process = getpid();
    bool started = open_listeners() && create_thread();
    if (!started)
        close_listeners();
    phase = started ? RUNNING : IDLE;
}

/* Says whether there was a thread, and it has ended. */
static bool stop_bridge(void)
{
    /* A child of a bare clone has no thread. The bridge's own runs the exit handlers if it was the last. */
    if (bridge_process != getpid() || pthread_equal(bridge, pthread_self()) || !begin_switch(RUNNING))
        return false;
    ask_to_stop();
    for (int waited = 0; !has_stopped() && waited < STOP_WAIT_MS; waited++)
        poll(NULL, 0, 1);
    bool ended = has_stopped() && pthread_join(bridge, NULL) == 0;
    phase = ended ? IDLE : RUNNING;
    return ended;
}

/* Whether a library shows that the thread which runs `routine` is UCX's. A profiler or sanitizer that wraps
 * pthread_create hides the routine, so UCX's InfiniBand module counts too: it is loaded just before that thread. */
static bool shows_ucx_thread(const struct library *library, const void *routine)
{
    if (is_named(library, "libucs"))
        return holds(library, routine);
    return !inherited && is_named(library, "libuct_ib");
}

static void after_new_thread(const void *routine)
{
    if (phase == OFF)
        return;
    if (logs_peers)
        wrap_new_providers();
    bool is_serving = phase == RUNNING && !is_asked_to_stop() && has_listeners();
    if (is_serving || !any_library(shows_ucx_thread, routine))
        return;
    if (phase == LOADING)
        due_once_loaded = true;
    /* A bridge whose sockets the program has closed is replaced. */
    stop_bridge();
    start_bridge();
}

/* UCX starts a thread before it makes any queue, so a libucs that is loaded late is noticed here.
 * Wrapping dlopen instead would break RUNPATH and $ORIGIN for its callers. */
EXPORTED int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*routine)(void *),
                            void *argument)
{
    int error = real_create()(thread, attributes, routine, argument);
    int saved = errno;
    /* The calls below are cancellation points, and pthread_create is not. */
    int cancellation;
    pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &cancellation);
    if (error == EAGAIN && stop_bridge()) {
        /* At a limit on threads the program's own come first. The kernel counts an ended one a moment longer. */
        for (int tries = 0; error == EAGAIN && tries < CREATE_RETRIES; tries++) {
            poll(NULL, 0, 1);
            error = real_create()(thread, attributes, routine, argument);
        }
    }
    if (!error)
        after_new_thread((const void *)routine);
    pthread_setcancelstate(cancellation, NULL);
    errno = saved;
    return error;
}

static void in_child(void)
{
    int saved = errno;
    reset_server_in_child();
    reset_calls_in_child();
    reset_guard_in_child();
    pthread_setspecific(main_thread, &main_thread);
    inherited |= phase != IDLE;
    if (phase != OFF)
        phase = IDLE;
    errno = saved;
}

static bool set_up(void)
{
    if (!real_create() || !__register_atfork || is_unwanted())
        return false;
    if (pthread_key_create(&main_thread, note_main_thread_ended) != 0)
        return false;
    pthread_setspecific(main_thread, &main_thread);
    least_stack = dlsym(RTLD_DEFAULT, "__pthread_get_minstack");
    return __register_atfork(pause_calls, resume_calls, in_child, NULL) == 0;
}

__attribute__((constructor)) static void loaded(void)
{
    int saved = errno;
    stay_out_of_containers();
    phase = set_up() ? IDLE : OFF;
    logs_peers = phase != OFF && wants_peers();
    if (due_once_loaded)
        start_bridge();
    errno = saved;
}

/* A thread that still ran at the exit would show as a leak in valgrind. */
__attribute__((destructor)) static void unloaded(void)
{
    end_all_calls();
    stop_bridge();
    phase = OFF;
}
