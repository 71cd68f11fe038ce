/* A rank with real UCX mapped, whose threads do what its arguments say.
 *
 *   rank [/LIBRARY] BEHAVIOUR [[NAME=]BEHAVIOUR]...
 *
 * The first behaviour is the main thread's. LIBRARY is a copy of standin.c. It prints a line when each thread is about
 * to begin, and SIGUSR1 turns a `switch` thread from polling to computing and back. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <linux/futex.h>
#include <poll.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/prctl.h>
#include <sys/select.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

static void *library;
static pthread_barrier_t ready;
static volatile sig_atomic_t switched;
static char block[1 << 20], other_block[1 << 20];

static void on_switch(int signal) { switched = !switched && signal; }

static void compute(int rounds) {
    for (volatile int i = 0; i < rounds; i++) {}
}

static ucp_worker_h new_worker(void) {
    ucp_params_t wanted = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG | UCP_FEATURE_WAKEUP};
    ucp_worker_params_t plain = {0};
    ucp_context_h context;
    ucp_worker_h worker;
    if (ucp_init(&wanted, NULL, &context) || ucp_worker_create(context, &plain, &worker)) exit(1);
    return worker;
}

static int armed(ucp_worker_h worker) {
    int fd;
    do ucp_worker_progress(worker);
    while (ucp_worker_arm(worker) != UCS_OK);
    if (ucp_worker_get_efd(worker, &fd)) exit(1);
    return fd;
}

/* An event loop, with a wake-up descriptor of its own beside `fd`. */
static void event_loop(int fd) {
    int set = epoll_create1(0), fds[] = {eventfd(0, 0), fd};
    struct epoll_event event = {.events = EPOLLIN};
    for (int i = 0; i < 2; i++) {
        event.data.fd = fds[i];
        epoll_ctl(set, EPOLL_CTL_ADD, fds[i], &event);
    }
    for (;;) epoll_wait(set, &event, 1, -1);
}

static void select_on(int fd) {
    fd_set fds;
    FD_ZERO(&fds);
    FD_SET(fd, &fds);
    select(fd + 1, &fds, NULL, NULL, NULL);
}

static void save(int file, size_t bytes) {
    if (pwrite(file, block, bytes, 0) < 0) exit(1);
}

static void wake(int event) {
    eventfd_t count;
    eventfd_write(event, 1);
    eventfd_read(event, &count);
}

/* The parent of a vfork cannot be interrupted, like a process on a hung file system. */
static void block_in_kernel(void) {
    if (vfork() == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        for (;;) pause();
    }
}

/* A futex whose word happens to equal the worker's descriptor, so that its arguments resemble those of a poll. */
static void timed_wait(ucp_worker_h worker) {
    static int word[512];
    word[0] = armed(worker);
    syscall(SYS_futex, word, FUTEX_WAIT_PRIVATE, word[0], &(struct timespec){.tv_sec = 100000});
}

#define ON(name) if (!strcmp(what, name)) for (;;)
#define STANDIN(name) ((void (*)(void))dlsym(library, name))

static void *behave(void *argument) {
    char *what = argument, *equals = strchr(what, '=');
    if (equals) {
        *equals = 0;
        prctl(PR_SET_NAME, what);
        what = equals + 1;
    }
    ucp_worker_h worker = strcmp(what, "exit") ? new_worker() : NULL;
    void (*step)(void) = library ? STANDIN("standin_step") : NULL;
    int file = fileno(tmpfile()), event = eventfd(0, 0);
    struct timespec now;
    if (worker) ucp_worker_progress(worker);
    if (pthread_barrier_wait(&ready) && write(1, "ready\n", 6) < 0) exit(1);

    ON("poll") ucp_worker_progress(worker);
    ON("poll-yield") ucp_worker_progress(worker), clock_gettime(CLOCK_MONOTONIC, &now), sched_yield();
    ON("poll-eventfd") ucp_worker_progress(worker), wake(event);
    ON("poll-nap") ucp_worker_progress(worker), usleep(atoi(getenv("NAP") ?: "1000"));
    ON("switch") switched ? compute(1000) : (void)ucp_worker_progress(worker);
    ON("ucp-wait") ucp_worker_progress(worker), ucp_worker_wait(worker);
    ON("efd-epoll") event_loop(armed(worker));
    ON("efd-poll") poll(&(struct pollfd){.fd = armed(worker), .events = POLLIN}, 1, 1000000);
    ON("efd-select") select_on(armed(worker));
    ON("idle-loop") event_loop(eventfd(0, 0));
    ON("compute") compute(1000);
    ON("copy") memcpy(other_block, block, sizeof block - switched);
    ON("sleep") pause();
    ON("nap") usleep(1000);
    ON("log") save(file, 100), usleep(10000);
    ON("checkpoint") save(file, sizeof block), usleep(20000);
    ON("timed-wait") timed_wait(worker);
    ON("long-sleep") sleep(100000);
    ON("open") open(getenv("FILE"), O_RDONLY);
    ON("stat") stat(getenv("FILE"), &(struct stat){0}), usleep(1000);
    ON("block") block_in_kernel();
    ON("exit") pthread_exit(NULL);
    ON("library-spin") step();
    ON("library-wait") STANDIN("standin_wait")();
    ON("library-done") step(), sleep(100000);
    exit(2);
}

int main(int count, char **words) {
    pthread_t thread;
    int first = words[1][0] == '/' ? 2 : 1;
    if (first == 2) {
        if (!(library = dlopen(words[1], RTLD_NOW))) return 1;
        if (getenv("HELPERS")) STANDIN("standin_start_helpers")();
    }
    setenv("UCX_TLS", "posix,self", 1);
    signal(SIGUSR1, on_switch);
    pthread_barrier_init(&ready, NULL, count - first);
    for (int i = first + 1; i < count; i++) pthread_create(&thread, NULL, behave, words[i]);
    behave(words[first]);
}
