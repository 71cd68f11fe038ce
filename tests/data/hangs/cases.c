/* MPI jobs that hang, and healthy ones that look as if they did: `cases NAME`, with two ranks or more.
 *
 * Each rank prints "ready RANK PID" first. Rank 1 is the one at fault. The tests find a line by its comment. */
#include <fcntl.h>
#include <mpi.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WORLD MPI_COMM_WORLD
#define CASE __attribute__((noinline)) static void

static int rank, size;
static volatile int forever = 1;
static char block[32 << 20];

CASE reduce(void) {
    int sum;
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, WORLD); /* reduce */
}

CASE mismatched_receive(void) {
    int value;
    if (rank == 1) MPI_Recv(&value, 1, MPI_INT, 0, 99, WORLD, MPI_STATUS_IGNORE); /* receive */
    reduce();
}

CASE all_send_first(void) {
    MPI_Send(block, 1 << 22, MPI_CHAR, (rank + 1) % size, 0, WORLD); /* send */
    MPI_Recv(block, 1 << 22, MPI_CHAR, MPI_ANY_SOURCE, 0, WORLD, MPI_STATUS_IGNORE);
}

CASE skipped_collective(void) {
    if (rank != 1) reduce();
    MPI_Barrier(WORLD); /* barrier */
    forever = 0;
}

CASE open_file(void) {
    if (rank == 1) close(open("fifo", O_RDONLY)); /* open */
    reduce();
}

CASE dead_rank(void) {
    while (rank == 1 && access("die", F_OK) != 0) usleep(10000);
    if (rank == 1) _exit(1);
    reduce();
}

CASE own_sleep(void) {
    if (rank == 1) sleep(100000); /* sleep */
    reduce();
}

static void recurse(int depth) {
    void (*volatile next)(int) = recurse;
    if (depth == 0) mismatched_receive();
    else next(depth - 1);
    forever = 0;
}

CASE deep_stack(void) { recurse(rank == 1 ? 20000 : 0); }

CASE mostly_asleep(void) {
    int value;
    while (rank > 1) pause();
    MPI_Recv(&value, 1, MPI_INT, 1 - rank, 0, WORLD, MPI_STATUS_IGNORE);
}

/* Rank 2 asks without end for a lock that rank 1 keeps. */
CASE window_lock(void) {
    long *cell;
    MPI_Win window;
    MPI_Win_allocate(sizeof *cell, sizeof *cell, MPI_INFO_NULL, WORLD, &cell, &window);
    if (rank == 1) MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window);
    MPI_Barrier(WORLD);
    if (rank == 2) MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
    reduce();
}

/* The workers of a task runtime scan an empty queue, and test a request that never completes. */
CASE idle_workers(void) {
    static volatile int tasks[2048];
    int value, done = 0;
    MPI_Request request;
    MPI_Irecv(&value, 1, MPI_INT, MPI_ANY_SOURCE, 99, WORLD, &request);
    while (!done) {
        for (int i = 0; i < 2048; i++) done += tasks[i];
        MPI_Test(&request, &done, MPI_STATUS_IGNORE);
    }
}

CASE allreduce_loop(void) {
    while (forever) reduce();
}

/* Prints the rate of each second. */
CASE allreduce_rate(void) {
    for (double start = MPI_Wtime(), calls = 0; forever; calls += 1000) {
        for (int i = 0; i < 1000; i++) reduce();
        double seconds = MPI_Wtime() - start;
        if (rank != 0 || seconds < 1) continue;
        printf("rate %.0f\n", calls / seconds);
        start = MPI_Wtime(), calls = 0;
    }
}

CASE converge(void) {
    for (volatile double residual = 1; forever;) residual = residual * 0.5 + 1;
}

CASE serial_phase(void) {
    if (rank == 1) converge();
    reduce();
}

CASE working_child(void) {
    if (rank == 1 && system("gzip </dev/zero >/dev/null") != 0) exit(1);
    reduce();
}

static void *run(void *work) {
    ((void (*)(void))work)();
    return NULL;
}

static void in_thread(void (*work)(void)) {
    pthread_t thread;
    pthread_create(&thread, NULL, run, work);
    pthread_join(thread, NULL);
}

CASE computing_thread(void) { in_thread(serial_phase); }

CASE communicating_thread(void) { in_thread(allreduce_loop); }

CASE checkpoint(void) {
    MPI_File file;
    MPI_File_open(WORLD, "checkpoint", MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
    MPI_Offset offset = (MPI_Offset)rank * sizeof block;
    while (forever) MPI_File_write_at_all(file, offset, block, sizeof block, MPI_CHAR, MPI_STATUS_IGNORE);
}

/* One message of 2 TiB, which is the same 256 MiB over and over. */
CASE large_transfer(void) {
    enum { PART = 256 << 20 };
    char *buffer = memset(malloc(PART), 1, PART);
    MPI_Datatype message;
    MPI_Type_vector(8192, PART, 0, MPI_CHAR, &message);
    MPI_Type_commit(&message);
    if (rank == 0) MPI_Send(buffer, 1, message, 1, 0, WORLD);
    if (rank == 1) MPI_Recv(buffer, 1, message, 0, 0, WORLD, MPI_STATUS_IGNORE);
    reduce();
}

CASE polling_master(void) {
    int has_message = 0;
    if (rank != 0) converge();
    while (!has_message) MPI_Iprobe(MPI_ANY_SOURCE, 0, WORLD, &has_message, MPI_STATUS_IGNORE);
}

#define ON(name) if (strcmp(words[1], #name) == 0) name()

int main(int count, char **words) {
    int level;
    MPI_Init_thread(&count, &words, MPI_THREAD_SERIALIZED, &level);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &size);
    for (int i = 0; i < 10 && !getenv("NO_FIRST_MESSAGE"); i++) reduce();
    setvbuf(stdout, NULL, _IOLBF, 0);
    /* In one write, so that the ranks' lines do not mix. */
    dprintf(STDOUT_FILENO, "ready %d %d\n", rank, getpid());

    ON(mismatched_receive);
    ON(all_send_first);
    ON(skipped_collective);
    ON(open_file);
    ON(dead_rank);
    ON(own_sleep);
    ON(deep_stack);
    ON(mostly_asleep);
    ON(window_lock);
    ON(idle_workers);
    ON(allreduce_loop);
    ON(allreduce_rate);
    ON(serial_phase);
    ON(working_child);
    ON(computing_thread);
    ON(communicating_thread);
    ON(checkpoint);
    ON(large_transfer);
    ON(polling_master);
    return MPI_Finalize();
}
