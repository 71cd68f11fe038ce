/* churn TEARDOWNS: connects two workers with many endpoints, uses them and closes them, until it has
 * closed so many. Every few rounds it replaces the workers too. It prints how many of each it closed. */
#include "ucp.h"
#include <err.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { SIDES = 2, ENDPOINTS_EACH = 50, ROUNDS_FOR_EACH_WORKER = 2 };
/* Lifetimes vary, so that teardowns fall at every point of a reader's cycle. */
#define LONGEST_LIFE 2.0

static struct worker workers[SIDES];
static ucp_ep_h endpoints[SIDES][ENDPOINTS_EACH];

static void progress_both(int wait_ms)
{
    for (int side = 0; side < SIDES; side++) {
        progress(&workers[side], wait_ms);
        if (workers[side].errors > 0)
            errx(1, "a send failed");
    }
}

static void connect_all(void)
{
    for (int side = 0; side < SIDES; side++) {
        ucp_address_t *address;
        size_t size;
        check(ucp_worker_get_address(workers[!side].handle, &address, &size), "ucp_worker_get_address");
        for (int i = 0; i < ENDPOINTS_EACH; i++)
            endpoints[side][i] = open_endpoint(&workers[side], address, false);
        ucp_worker_release_address(workers[!side].handle, address);
    }
}

static void exchange_messages(void)
{
    for (int side = 0; side < SIDES; side++) {
        workers[side].received = 0;
        for (int i = 0; i < ENDPOINTS_EACH; i++)
            send_message(&workers[side], endpoints[side][i]);
    }
    while (workers[0].received < ENDPOINTS_EACH || workers[1].received < ENDPOINTS_EACH)
        progress_both(1);
}

static void close_all(void)
{
    void *requests[SIDES * ENDPOINTS_EACH];
    for (int i = 0; i < SIDES * ENDPOINTS_EACH; i++)
        requests[i] = ucp_ep_close_nbx(endpoints[i % SIDES][i / SIDES], &(ucp_request_param_t){0});
    for (int i = 0; i < SIDES * ENDPOINTS_EACH; i++)
        while (!has_finished(requests[i]))
            progress_both(1);
}

static void run_round(void)
{
    connect_all();
    exchange_messages();
    for (double end = seconds_now() + LONGEST_LIFE * drand48(); seconds_now() < end;)
        progress_both(20);
    close_all();
}

int main(int count, char **words)
{
    if (count != 2)
        errx(2, "usage: churn TEARDOWNS");
    long wanted = atol(words[1]), closed_endpoints = 0, closed_workers = 0;
    srand48(getpid());
    ucp_context_h context = open_context(false);
    while (closed_endpoints < wanted) {
        for (int side = 0; side < SIDES; side++)
            open_worker(&workers[side], context, false);
        for (int round = 0; round < ROUNDS_FOR_EACH_WORKER && closed_endpoints < wanted; round++) {
            run_round();
            closed_endpoints += SIDES * ENDPOINTS_EACH;
        }
        for (int side = 0; side < SIDES; side++)
            close_worker(&workers[side]);
        closed_workers += SIDES;
    }
    ucp_cleanup(context);
    printf("%ld %ld\n", closed_endpoints, closed_workers);
}
