/* loader STEP...: loads UCX late, as Python does, and then does what real programs do to a
 * preloaded library. Any step that fails ends it with status 1. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define UCP(function) ((__typeof__(&function))dlsym(ucp, #function))

static void *ucp;
static ucp_context_h context;
static const char *step;

static void check(int holds)
{
    if (!holds) {
        fprintf(stderr, "loader: %s failed: %m\n", step);
        exit(1);
    }
}

static void load(const char *libucp)
{
    ucp = dlopen(libucp, RTLD_NOW | RTLD_LOCAL);
    if (!ucp)
        fprintf(stderr, "%s\n", dlerror());
    check(ucp != NULL);
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    check(UCP(ucp_init_version)(1, 12, &features, NULL, &context) == UCS_OK);
}

static ucp_worker_h make_worker(void)
{
    ucp_worker_h worker;
    check(UCP(ucp_worker_create)(context, &(ucp_worker_params_t){0}, &worker) == UCS_OK);
    return worker;
}

/* Lifetimes differ, so that teardowns meet every stage of a watcher's round. */
static void churn(int total)
{
    ucp_worker_h workers[8] = {0};
    for (int made = 0; made < total; made++) {
        ucp_worker_h *slot = &workers[__builtin_ctz(random() | 1 << 7)];
        if (*slot)
            UCP(ucp_worker_destroy)(*slot);
        *slot = make_worker();
        usleep(random() % 40000);
    }
}

static void fork_children(int total)
{
    for (int status; total--;) {
        pid_t child = fork();
        if (child == 0)
            exit(0);
        check(waitpid(child, &status, 0) == child && status == 0);
    }
}

static void *nothing(void *unused) { return unused; }

static void run_thread(void)
{
    pthread_t thread;
    check(!pthread_create(&thread, NULL, nothing, NULL) && !pthread_join(thread, NULL));
}

/* Prints the pid, and waits for a line. */
static void await_line(void)
{
    printf("%d\n", getpid());
    fflush(stdout);
    for (char byte = 0; byte != '\n' && read(STDIN_FILENO, &byte, 1) == 1;) {
    }
}

/* As a data loader's worker is: a child with a thread of its own, and no use for UCX. */
static void fork_helper(void)
{
    pid_t child = fork();
    if (child == 0) {
        run_thread();
        await_line();
        _exit(0);
    }
    check(waitpid(child, NULL, 0) == child);
}

static int is(const char *name) { return strcmp(step, name) == 0; }

int main(int count, char **words)
{
    (void)count;
    while ((step = *++words)) {
        if (is("load"))
            load(*++words);
        else if (is("worker"))
            make_worker();
        else if (is("churn"))
            churn(atoi(*++words));
        else if (is("thread"))
            run_thread();
        else if (is("forks"))
            fork_children(atoi(*++words));
        else if (is("detach"))
            check(daemon(1, 1) == 0);
        else if (is("end-main"))
            pthread_exit(NULL);
        else if (is("helper"))
            fork_helper();
        else if (is("undumpable"))
            check(prctl(PR_SET_DUMPABLE, 0) == 0);
        else if (is("wait"))
            await_line();
        else if (is("exec"))
            check(execvp(words[1], words + 1) == 0);
        else
            check(0);
    }
    return 0;
}
