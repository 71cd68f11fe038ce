/* peer [--spin] [--handle-errors]: a UCX process that takes commands, one a line, on standard input.
 *
 * It answers each, and its own start, with "PID SENT RECEIVED PENDING_SENDS ERRORS" of its current worker,
 * and between commands it keeps polling that worker alone. It ends with its input.
 *
 *   address FILE   writes the worker's address
 *   connect FILE   makes an endpoint to that address, and sends one message
 *   close          closes the worker's endpoints
 *   send N         posts N messages on each of the worker's endpoints
 *   stream         keeps sending on each of them, a few thousand messages a second
 *   wait           only polls
 *   compute N      posts N messages on each, and then makes no call to UCX
 *   worker N       makes worker N the current one, and creates it if it is new
 *   exit-main      ends the main thread, and carries on in another
 *   fork           a child opens the device for itself and takes the commands, while the parent sleeps
 *   status         only answers
 */
#include "ucp.h"
#include <err.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MAX_WORKERS = 4, MAX_ENDPOINTS = 64, MAX_ADDRESS = 4096, STREAM_BATCH = 32, STREAM_PAUSE_MS = 10 };

static struct connections {
    struct worker worker;
    ucp_ep_h endpoints[MAX_ENDPOINTS];
    int count;
} all[MAX_WORKERS], *current;

static ucp_context_h context;
static bool spin, handle_errors;
static enum { WAITING, STREAMING, COMPUTING } mode;
static volatile sig_atomic_t has_input = true;

static void *run(void *unused);

static void choose_worker(int number)
{
    if (number < 0 || number >= MAX_WORKERS)
        errx(2, "there can be no worker %d", number);
    current = &all[number];
    if (!current->worker.handle)
        open_worker(&current->worker, context, spin);
}

static void write_address(const char *path)
{
    ucp_address_t *address;
    size_t size;
    check(ucp_worker_get_address(current->worker.handle, &address, &size), "ucp_worker_get_address");
    FILE *file = fopen(path, "w");
    if (!file || fwrite(address, size, 1, file) != 1 || fclose(file) != 0)
        err(1, "%s", path);
    ucp_worker_release_address(current->worker.handle, address);
}

static void connect_to(const char *path)
{
    char address[MAX_ADDRESS];
    FILE *file = fopen(path, "r");
    if (!file || fread(address, 1, sizeof address, file) == 0 || fclose(file) != 0)
        err(1, "%s", path);
    if (current->count == MAX_ENDPOINTS)
        errx(2, "too many endpoints");
    ucp_ep_h endpoint = open_endpoint(&current->worker, (ucp_address_t *)address, handle_errors);
    current->endpoints[current->count++] = endpoint;
    send_message(&current->worker, endpoint);
}

static void close_all(void)
{
    while (current->count > 0) {
        void *request = ucp_ep_close_nbx(current->endpoints[--current->count], &(ucp_request_param_t){0});
        while (!has_finished(request))
            progress(&current->worker, 10);
    }
}

static void send_on_each(int messages)
{
    for (int i = 0; i < messages * current->count; i++)
        send_message(&current->worker, current->endpoints[i % current->count]);
}

static void answer(void)
{
    const struct worker *worker = &current->worker;
    printf("%d %ld %ld %ld %ld\n", getpid(), worker->sent, worker->received, worker->pending_sends, worker->errors);
    fflush(stdout);
}

static void on_input(int number)
{
    (void)number;
    has_input = true;
}

/* A signal announces commands, so that an idle peer waits for nothing but UCX. */
static void start(void)
{
    signal(SIGIO, on_input);
    fcntl(STDIN_FILENO, F_SETOWN, getpid());
    fcntl(STDIN_FILENO, F_SETFL, O_ASYNC | O_NONBLOCK);
    context = open_context(spin);
    memset(all, 0, sizeof all);
    choose_worker(0);
}

static void exit_main_thread(void)
{
    pthread_t thread;
    answer();
    has_input = true;
    pthread_create(&thread, NULL, run, NULL);
    pthread_exit(NULL);
}

static void continue_in_child(void)
{
    if (fork() != 0) {
        wait(NULL);
        _exit(0);
    }
    start();
}

static void obey(const char *line)
{
    char verb[16] = "", argument[256] = "";
    sscanf(line, "%15s %255s", verb, argument);
    if (strcmp(verb, "address") == 0) {
        write_address(argument);
    } else if (strcmp(verb, "connect") == 0) {
        connect_to(argument);
    } else if (strcmp(verb, "close") == 0) {
        close_all();
    } else if (strcmp(verb, "send") == 0) {
        send_on_each(atoi(argument));
    } else if (strcmp(verb, "stream") == 0) {
        mode = STREAMING;
    } else if (strcmp(verb, "wait") == 0) {
        mode = WAITING;
    } else if (strcmp(verb, "compute") == 0) {
        send_on_each(atoi(argument));
        mode = COMPUTING;
    } else if (strcmp(verb, "worker") == 0) {
        choose_worker(atoi(argument));
    } else if (strcmp(verb, "exit-main") == 0) {
        exit_main_thread();
    } else if (strcmp(verb, "fork") == 0) {
        continue_in_child();
    } else if (strcmp(verb, "status") != 0) {
        errx(2, "unknown command: %s", verb);
    }
    answer();
}

static void take_commands(void)
{
    char line[512];
    has_input = false;
    clearerr(stdin);
    while (fgets(line, sizeof line, stdin))
        obey(line);
    if (feof(stdin))
        _exit(0);
}

static void stream(void)
{
    static double next_batch;
    struct worker *worker = &current->worker;
    if (worker->pending_sends == 0 && worker->errors == 0 && seconds_now() >= next_batch) {
        send_on_each(STREAM_BATCH);
        next_batch = seconds_now() + STREAM_PAUSE_MS / 1e3;
    }
    progress(worker, worker->pending_sends ? 1000 : STREAM_PAUSE_MS);
}

static void *run(void *unused)
{
    for (;;) {
        if (has_input)
            take_commands();
        if (mode == STREAMING)
            stream();
        else if (mode == WAITING)
            progress(&current->worker, 1000);
    }
    return unused;
}

int main(int count, char **words)
{
    for (int i = 1; i < count; i++) {
        if (strcmp(words[i], "--spin") == 0)
            spin = true;
        else if (strcmp(words[i], "--handle-errors") == 0)
            handle_errors = true;
        else
            errx(2, "usage: peer [--spin] [--handle-errors]");
    }
    start();
    answer();
    run(NULL);
}
