/* An MPI job that reduces one number, twenty times a second, for good. Rank 0 says when it has begun. */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int main(int count, char **words)
{
    int rank, one = 1, sum;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (long round = 0;; round++) {
        MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        if (round == 0 && rank == 0) {
            puts("reducing");
            fflush(stdout);
        }
        usleep(50 * 1000);
    }
}
