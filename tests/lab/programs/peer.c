/* peer DIR RANK PHASE...: one of two UCX processes, which find each other through files in DIR.
 *
 * Each phase lasts until SIGUSR1, and prints its name as it starts. The process waits on UCX's
 * event descriptor, which leaves the lab's two emulated cores to others; with PEER_SPIN set it
 * polls without rest, as MPI does. */
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

enum { WINDOW = 32, SMALL = 8, LARGE = 64 << 10 };

static ucp_worker_h worker;
static ucp_ep_h endpoint;
static int events = -1, sending;
static long sent, received;
static bool receiving;
static char outbox[LARGE], inbox[LARGE];
static volatile sig_atomic_t signals;
static int phase;
static double argument;

static void check(ucs_status_t status, const char *what)
{
    if (status != UCS_OK) {
        fprintf(stderr, "%s: %s\n", what, ucs_status_string(status));
        exit(1);
    }
}

static void on_signal(int number) { signals += number == SIGUSR1; }
static bool lasts(void) { return signals <= phase; }

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

static void on_sent(void *request, ucs_status_t status, void *unused)
{
    (void)unused;
    check(status, "send");
    sending--;
    ucp_request_free(request);
}

static void on_received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *unused)
{
    (void)info, (void)unused;
    check(status, "receive");
    receiving = false;
    received++;
    ucp_request_free(request);
}

static void post(size_t size)
{
    ucp_request_param_t how = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK, .cb.send = on_sent};
    void *request = ucp_tag_send_nbx(endpoint, outbox, size, 1, &how);
    if (UCS_PTR_IS_ERR(request))
        check(UCS_PTR_STATUS(request), "send");
    sending += request != NULL;
    sent++;
}

/* Takes whatever arrives. Returns once something has happened, or after `wait_ms`. */
static void progress(int wait_ms)
{
    if (!receiving) {
        ucp_request_param_t how = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
                                   .cb.recv = on_received};
        receiving = true;
        ucp_tag_recv_nbx(worker, inbox, sizeof inbox, 1, -1, &how);
        return;
    }
    if (ucp_worker_progress(worker) == 0 && events >= 0 && ucp_worker_arm(worker) == UCS_OK)
        poll(&(struct pollfd){events, POLLIN, 0}, 1, wait_ms);
}

static void progress_for(double seconds)
{
    for (double end = now() + seconds; lasts() && now() < end;)
        progress(seconds < 1 ? 1000 * seconds : 1000);
}

static void post_when_able(size_t size)
{
    while (lasts() && sending >= WINDOW)
        progress(1000);
    if (lasts())
        post(size);
}

static void compute_for(double seconds)
{
    for (double end = now() + seconds; lasts() && now() < end;)
        for (volatile int i = 0; i < 2000000; i++) {
        }
}

/* The phases. Each is called again and again while it lasts. */

static void wait_in_ucx(void) { progress(1000); }
static void stream(void) { post_when_able(argument ? argument : SMALL); }
static void compute(void) { compute_for(1); }

static void trickle(void)
{
    post_when_able(SMALL);
    progress_for(0.2);
}

/* Sends so many without collecting a completion, and moves on by itself. */
static void burst(void)
{
    for (int i = 0; i < argument; i++)
        post(SMALL);
    raise(SIGUSR1);
}

static void ping(void)
{
    long before = received;
    post(SMALL);
    while (lasts() && received == before)
        progress(1000);
    progress_for(0.2);
}

static void pong(void)
{
    progress(1000);
    if (sent < received)
        post(SMALL);
}

/* Leaves completions owed all through each spell of computing. */
static void alternate(void)
{
    progress_for(3);
    for (int i = 0; i < 100; i++)
        post(SMALL);
    compute_for(argument);
    puts("exchanging");
}

static void checkpoint(void)
{
    int file = open("checkpoint", O_WRONLY | O_CREAT, 0600);
    for (int i = 0; i < 16; i++)
        if (write(file, outbox, sizeof outbox) < 0)
            check(UCS_ERR_IO_ERROR, "checkpoint");
    close(file);
    usleep(250000);
}

static const struct {
    const char *name;
    void (*step)(void);
} phases[] = {{"wait", wait_in_ucx}, {"stream", stream},       {"compute", compute},
              {"trickle", trickle},  {"burst", burst},         {"ping", ping},
              {"pong", pong},        {"alternate", alternate}, {"checkpoint", checkpoint}};

static void start_ucx(void)
{
    bool spin = getenv("PEER_SPIN");
    ucp_context_h context;
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                             .features = UCP_FEATURE_TAG | (spin ? 0 : UCP_FEATURE_WAKEUP)};
    check(ucp_init(&features, NULL, &context), "ucp_init");
    check(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker), "ucp_worker_create");
    if (!spin)
        check(ucp_worker_get_efd(worker, &events), "ucp_worker_get_efd");
}

static void meet(int rank)
{
    static const char *const drafts[] = {"draft.0", "draft.1"}, *const files[] = {"address.0", "address.1"};
    ucp_address_t *own;
    size_t length;
    check(ucp_worker_get_address(worker, &own, &length), "ucp_worker_get_address");
    int file = creat(drafts[rank], 0644);
    if (write(file, own, length) < 0 || close(file) || rename(drafts[rank], files[rank]))
        check(UCS_ERR_IO_ERROR, files[rank]);
    while ((file = open(files[!rank], O_RDONLY)) < 0)
        usleep(200000);
    if (read(file, inbox, sizeof inbox) <= 0 || close(file))
        check(UCS_ERR_IO_ERROR, files[!rank]);
    ucp_ep_params_t to = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = (ucp_address_t *)inbox};
    check(ucp_ep_create(worker, &to, &endpoint), "ucp_ep_create");
    post(SMALL);
    while (sending || !received)
        progress(200);
}

int main(int count, char **words)
{
    if (count < 4 || chdir(words[1]))
        check(UCS_ERR_INVALID_PARAM, "usage: peer DIR RANK PHASE[=NUMBER]...");
    setlinebuf(stdout);
    signal(SIGUSR1, on_signal);
    start_ucx();
    meet(atoi(words[2]) != 0);
    printf("connected with UCX %s\n", ucp_get_version_string());
    for (; phase < count - 3; phase++) {
        char *name = strtok(words[3 + phase], "="), *number = strtok(NULL, "");
        size_t kind = 0;
        while (strcmp(phases[kind].name, name) != 0)
            if (++kind == sizeof phases / sizeof *phases)
                check(UCS_ERR_NO_ELEM, name);
        argument = number ? atof(number) : 0;
        printf("%s after %ld sent and %ld received\n", name, sent, received);
        while (lasts())
            phases[kind].step();
    }
    return 0;
}
