/* endpoints COUNT: connects two workers with so many endpoints in all, prints a line, and polls until it is killed. */
#include "ucp.h"
#include <err.h>
#include <stdio.h>
#include <stdlib.h>

enum { SIDES = 2, POLL_MS = 50 };

static struct worker workers[SIDES];

static void progress_both(int timeout_ms)
{
    for (int side = 0; side < SIDES; side++)
        progress(&workers[side], timeout_ms);
}

int main(int count, char **words)
{
    if (count != 2)
        errx(2, "usage: endpoints COUNT");
    ucp_context_h context = open_context(false);
    ucp_address_t *addresses[SIDES];
    for (int side = 0; side < SIDES; side++) {
        size_t size;
        open_worker(&workers[side], context, false);
        check(ucp_worker_get_address(workers[side].handle, &addresses[side], &size), "ucp_worker_get_address");
    }
    for (long made = 1; made <= atol(words[1]) / SIDES; made++) {
        for (int side = 0; side < SIDES; side++)
            send_message(&workers[side], open_endpoint(&workers[side], addresses[!side], false));
        while (workers[0].received < made || workers[1].received < made)
            progress_both(1);
    }
    puts("connected");
    fflush(stdout);
    for (;;)
        progress_both(POLL_MS);
}
