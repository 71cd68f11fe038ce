/* state STEP...: prints what a program can see of its own process. With -DWITH_UCX it is linked to UCX, and
 * prints it while UCX runs. A step that fails ends it with status 1; otherwise the status is 42. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <sched.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_DESCRIPTOR = 4096 };

static const char *step;
static char filled[MAX_DESCRIPTOR];

static void check(int holds)
{
    if (!holds) {
        fprintf(stderr, "state: %s failed: %s\n", step, strerror(errno));
        exit(1);
    }
}

#ifdef OWN_ASAN_OPTIONS
const char *__asan_default_options(void) { return "detect_leaks=0"; }
#endif

#ifdef WITH_UCX
#include <ucp/api/ucp.h>

static ucp_context_h context;
static ucp_worker_h worker;

static void start_ucx(void)
{
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    check(ucp_init(&features, NULL, &context) == UCS_OK);
    check(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker) == UCS_OK);
}

static void stop_ucx(void)
{
    ucp_worker_destroy(worker);
    ucp_cleanup(context);
}
#else
static void start_ucx(void) {}
static void stop_ucx(void) {}
#endif

static void print_signals(void)
{
    sigset_t blocked, pending;
    sigprocmask(SIG_BLOCK, NULL, &blocked);
    sigpending(&pending);
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action;
        if (sigaction(number, NULL, &action) != 0)
            continue;
        const char *kind = action.sa_handler == SIG_DFL ? "default" : action.sa_handler == SIG_IGN ? "ignored" : "caught";
        printf("signal %d %s blocked %d pending %d\n", number, kind, sigismember(&blocked, number),
               sigismember(&pending, number));
    }
}

static void print_state(void)
{
    for (int number = 0; number < MAX_DESCRIPTOR; number++)
        if (fcntl(number, F_GETFD) >= 0)
            printf("descriptor %d flags %d\n", number, fcntl(number, F_GETFD));
    print_signals();
    struct rlimit limit;
    for (int resource = 0; getrlimit(resource, &limit) == 0; resource++)
        printf("limit %d %llu %llu\n", resource, (unsigned long long)limit.rlim_cur, (unsigned long long)limit.rlim_max);
    for (char **variable = environ; *variable; variable++)
        printf("variable %s\n", *variable);
    printf("umask %o\n", umask(022));
    printf("has children %d\n", waitpid(-1, NULL, WNOHANG) >= 0);
}

/* Starts a command in a state that no default would restore. */
static void exec_in_unusual_state(char **command)
{
    signal(SIGPIPE, SIG_IGN);
    signal(SIGCHLD, SIG_IGN);
    signal(SIGHUP, SIG_IGN);
    sigset_t blocked;
    sigemptyset(&blocked);
    sigaddset(&blocked, SIGUSR1);
    sigaddset(&blocked, SIGCHLD);
    sigprocmask(SIG_BLOCK, &blocked, NULL);
    raise(SIGUSR1);
    check(setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}) == 0);
    umask(077);
    check(dup2(STDERR_FILENO, 9) == 9);
    close(STDIN_FILENO);
    check(execvp(command[0], command) == 0);
}

static void *nothing(void *unused) { return unused; }

static void run_thread(void)
{
    /* Through its address, as C++'s std::thread does: a program that is not position-independent then has a stub. */
    __typeof__(pthread_create) *volatile create = pthread_create;
    pthread_t thread;
    errno = create(&thread, NULL, nothing, NULL);
    check(errno == 0 && pthread_join(thread, NULL) == 0);
}

/* Prints the pid, and waits for a line. */
static void await_line(void)
{
    printf("%d\n", getpid());
    fflush(stdout);
    for (char byte = 0; byte != '\n' && read(STDIN_FILENO, &byte, 1) == 1;) {
    }
}

static void close_all_but_standard_streams(void)
{
    for (int number = STDERR_FILENO + 1; number < MAX_DESCRIPTOR; number++)
        close(number);
}

/* Puts a file of its own, /dev/null, at every number that was in use. */
static void fill_descriptors(void)
{
    int null = open("/dev/null", O_RDONLY);
    for (int number = STDERR_FILENO + 1; number < MAX_DESCRIPTOR; number++)
        if (fcntl(number, F_GETFD) >= 0)
            filled[number] = dup2(null, number) == number;
}

static void check_descriptors(void)
{
    struct stat about;
    for (int number = 0; number < MAX_DESCRIPTOR; number++)
        check(!filled[number] || (fstat(number, &about) == 0 && S_ISCHR(about.st_mode)));
}

static int is(const char *name) { return strcmp(step, name) == 0; }

int main(int count, char **words)
{
    (void)count;
    while ((step = *++words)) {
        if (is("print"))
            print_state();
        else if (is("start"))
            start_ucx();
        else if (is("stop"))
            stop_ucx();
        else if (is("thread"))
            run_thread();
        else if (is("unshare"))
            check(unshare(CLONE_NEWUSER) == 0);
        else if (is("close-all"))
            close_all_but_standard_streams();
        else if (is("fill-descriptors"))
            fill_descriptors();
        else if (is("check-descriptors"))
            check_descriptors();
        else if (is("end-main"))
            pthread_exit(NULL);
        else if (is("wait"))
            await_line();
        else if (is("unusual"))
            exec_in_unusual_state(words + 1);
        else
            check(0);
    }
    return 42;
}
