/* Keeps the bridge's requests apart from the program's changes to what they read.
 *
 * Any number of the program's threads may be in a change at once, and changes may nest. A request runs only when
 * there is none. A request that is waiting holds up no change, so the guard adds no lock order to the program's
 * own. The two sides take turns: the last change to end hands over to a waiting request, and changes that began
 * during a request go before the next one. */
#include "bridge.h"

#include <errno.h>
#include <linux/futex.h>
#include <pthread.h>
#include <stdatomic.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* The low bits of `state` count the changes that are running, or waiting for a request. */
enum { REQUEST_RUNS = 1 << 30, REQUEST_WAITS = 1 << 29, CHANGES = REQUEST_WAITS - 1 };
/* Listing 1,000 new endpoints takes up to 35 ms. A request that takes this long waits for the program itself. */
enum { MAX_WAIT_MS = 5000, SLEEP_MS = 20 };

static atomic_int state;
static _Atomic pthread_t bridge_thread;

static long long milliseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000LL + now.tv_nsec / 1000000;
}

/* Returns the time slept. What is beyond SLEEP_MS is left out, as the whole process may have been stopped. */
static int sleep_while(int seen)
{
    int saved = errno;
    long long began = milliseconds();
    syscall(SYS_futex, &state, FUTEX_WAIT_PRIVATE, seen, &(struct timespec){.tv_nsec = SLEEP_MS * 1000000L});
    long long slept = milliseconds() - began;
    errno = saved;
    return slept < SLEEP_MS ? slept : SLEEP_MS;
}

static void wake_all(void)
{
    syscall(SYS_futex, &state, FUTEX_WAKE_PRIVATE, INT_MAX);
}

/* Returns what to pass to end_change. */
bool begin_change(void)
{
    if (pthread_equal(pthread_self(), bridge_thread))
        return false;
    int waited = 0;
    for (int seen = ++state; seen & REQUEST_RUNS; seen = state) {
        waited += sleep_while(seen);
        if (waited >= MAX_WAIT_MS)
            end_request();
    }
    return true;
}

void end_change(bool began)
{
    int seen = state;
    /* The count is 0 in a child that was forked during the change. */
    while (began && (seen & CHANGES)) {
        bool hands_over = seen == (REQUEST_WAITS | 1);
        if (atomic_compare_exchange_weak(&state, &seen, hands_over ? REQUEST_RUNS : seen - 1)) {
            if (hands_over)
                wake_all();
            return;
        }
    }
}

/* Waits for as long as it takes, as a reader has its own deadline. Fails only if the thread is to stop. */
bool begin_request(void)
{
    while (!is_asked_to_stop()) {
        int seen = state;
        if (seen & REQUEST_RUNS)
            return true;
        int next = (seen & CHANGES) ? seen | REQUEST_WAITS : REQUEST_RUNS;
        if (atomic_compare_exchange_weak(&state, &seen, next) && next != REQUEST_RUNS)
            sleep_while(next);
    }
    end_request();
    return false;
}

void end_request(void)
{
    if (atomic_fetch_and(&state, CHANGES) & CHANGES)
        wake_all();
}

/* UCX may call a hook from within a request, which must not wait for itself. */
void exempt_thread(pthread_t thread)
{
    bridge_thread = thread;
}

void reset_guard_in_child(void)
{
    state = 0;
    exempt_thread(0);
}
