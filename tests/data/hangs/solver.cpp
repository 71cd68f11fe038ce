// A mismatched receive below an inlined method.
#include <cstdio>
#include <mpi.h>
#include <unistd.h>

namespace solver {
struct Halo {
    int value = 0;
    void exchange() {
        MPI_Recv(&value, 1, MPI_INT, 0, 99, MPI_COMM_WORLD, MPI_STATUS_IGNORE); /* receive */
    }
};

__attribute__((noinline)) int step(int rank) {
    Halo halo;
    if (rank == 1) halo.exchange();
    MPI_Barrier(MPI_COMM_WORLD);
    return halo.value;
}
} // namespace solver

int main(int count, char **words) {
    int rank;
    MPI_Init(&count, &words);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    dprintf(STDOUT_FILENO, "ready %d %d\n", rank, getpid());
    return solver::step(rank) + MPI_Finalize();
}
