/* An MPI job that checks every byte of all-to-alls, from 4 bytes to 1 MiB for each pair of ranks. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>

enum { SIZES = 19, MOST_WORDS = 1 << (SIZES - 1), ROUNDS = 2 * SIZES };

static int expected(int from, int to, int round, int index) { return from + 64 * to + 4096 * round + 7 * index; }

int main(int count, char **words)
{
    int rank, ranks;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    int *out = calloc(ranks, MOST_WORDS * sizeof *out);
    int *in = calloc(ranks, MOST_WORDS * sizeof *in);
    for (int round = 0; round < ROUNDS; round++) {
        int each = 1 << round % SIZES;
        for (int i = 0; i < ranks * each; i++)
            out[i] = expected(rank, i / each, round, i % each);
        MPI_Alltoall(out, each, MPI_INT, in, each, MPI_INT, MPI_COMM_WORLD);
        for (int i = 0; i < ranks * each; i++)
            if (in[i] != expected(i / each, rank, round, i % each))
                MPI_Abort(MPI_COMM_WORLD, 1);
    }
    MPI_Finalize();
    if (rank == 0)
        printf("%d all-to-alls among %d ranks arrived intact\n", ROUNDS, ranks);
}
