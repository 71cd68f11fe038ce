/* An MPI job that reduces one number, twenty times a second. Rank 0 says when it has begun, and when all ranks have
 * paused. Files in the current directory steer it:
 *
 *   pause    all ranks wait between two reductions, for as long as it is there
 *   finish   all end normally
 *   crash, abort, hog, leave   rank 1 writes through a null pointer, calls MPI_Abort, takes memory without end,
 *                              or waits for a message that never comes */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { GO_ON, PAUSE, FINISH };

static int exists(const char *file) { return access(file, F_OK) == 0; }

static void misbehave(void)
{
    static int *volatile nowhere;
    static void *volatile block;
    if (exists("crash"))
        *nowhere = 1;
    if (exists("abort"))
        MPI_Abort(MPI_COMM_WORLD, 3);
    while (exists("hog") && (block = malloc(1 << 20)))
        memset(block, 1, 1 << 20);
    if (exists("leave"))
        MPI_Recv(NULL, 0, MPI_INT, 0, 99, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
}

int main(int count, char **words)
{
    int rank, order = GO_ON;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    setlinebuf(stdout);
    for (long round = 0; order != FINISH; round++) {
        int own = exists("finish") ? FINISH : exists("pause") ? PAUSE : GO_ON;
        MPI_Allreduce(&own, &order, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
        if (rank == 0 && (round == 0 || order == PAUSE))
            puts(order == PAUSE ? "paused" : "reducing");
        do
            usleep(50 * 1000);
        while (order == PAUSE && exists("pause"));
        if (rank == 1)
            misbehave();
    }
    return MPI_Finalize();
}
