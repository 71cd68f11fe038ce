/* ranks CULPRIT FILE: an MPI job that reduces in a loop until FILE exists. Then rank CULPRIT skips
 * the collective and sleeps, which deadlocks the others. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int count, char **words)
{
    int rank, one = 1, sum;
    if (count != 3 || MPI_Init(&count, &words) != MPI_SUCCESS)
        return 1;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    for (int round = 0; rank != atoi(words[1]) || access(words[2], F_OK) != 0; round++) {
        MPI_Allreduce(&one, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        if (round == 0 && rank == 0) {
            puts("connected");
            fflush(stdout);
        }
        usleep(200000);
    }
    pause();
}
