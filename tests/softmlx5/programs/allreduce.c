/* An MPI job that reduces one number, twenty times a second, for good. Rank 0 says when it has begun, and when all
 * ranks have paused, which they do while there is a file `pause`. */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

static int is_paused(void) { return access("pause", F_OK) == 0; }

int main(int count, char **words)
{
    int rank;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    setlinebuf(stdout);
    for (long round = 0;; round++) {
        int own = is_paused(), any;
        MPI_Allreduce(&own, &any, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
        if (rank == 0 && (round == 0 || any))
            puts(any ? "paused" : "reducing");
        do
            usleep(50 * 1000);
        while (any && is_paused());
    }
}
