/* Keeps fork and exit apart from the bridge's calls into UCX and the loader. A child that was forked during one
 * would find a lock held for good, and an exit would run UCX's destructors under it. */
#include "bridge.h"

#include <errno.h>
#include <poll.h>
#include <stdatomic.h>

enum { MAX_WAIT_MS = 500 };

static atomic_int calls, forks;
static atomic_bool exiting;

/* Each side raises its own count and then reads the other's, so they never both go ahead. */
bool begin_call(void)
{
    calls++;
    if (!forks && !exiting)
        return true;
    calls--;
    return false;
}

void end_call(void)
{
    calls--;
}

/* The bound is for a program that forks or exits from a signal handler, while it holds a lock that the call needs. */
static void await_calls(void)
{
    int saved = errno;
    for (int waited = 0; calls > 0 && waited < MAX_WAIT_MS; waited++)
        poll(NULL, 0, 1);
    errno = saved;
}

void pause_calls(void)
{
    forks++;
    await_calls();
}

void resume_calls(void)
{
    forks--;
}

void reset_calls_in_child(void)
{
    forks = 0;
    calls = 0;
}

void end_all_calls(void)
{
    if (!atomic_exchange(&exiting, true))
        await_calls();
}

bool calls_have_ended(void)
{
    return exiting;
}
