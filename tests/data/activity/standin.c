/* Stands in for any library: the tests copy it to libcuda.so.1, libnccl.so.2 and so on. Built without optimisation. */
#include <pthread.h>
#include <sched.h>
#include <unistd.h>

static pthread_cond_t never = PTHREAD_COND_INITIALIZER;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void standin_step(void) {
    for (volatile int i = 0; i < 200; i++) {}
}

static void wait_for_device(void) {
    pthread_mutex_lock(&lock);
    for (;;) pthread_cond_wait(&never, &lock);
}

static void wait_for_stream(void) { wait_for_device(); }

void standin_wait(void) { wait_for_stream(); }

static void *idle_helper(void *unused) {
    standin_wait();
    return unused;
}

static void *ticking_helper(void *unused) {
    for (;;) {
        for (int i = 0; i < 20; i++) standin_step();
        usleep(5000);
    }
    return unused;
}

/* Threads with no name of their own, as ROCm has. */
void standin_start_helpers(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, idle_helper, NULL);
    pthread_create(&thread, NULL, ticking_helper, NULL);
}
