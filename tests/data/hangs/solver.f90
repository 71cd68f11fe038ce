! A mismatched receive.
program solver
  use mpi
  implicit none
  integer :: rank, error

  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  print '(a, i0, 1x, i0)', 'ready ', rank, getpid()
  flush (6)
  if (rank == 1) call exchange()
  call MPI_Barrier(MPI_COMM_WORLD, error)
  call MPI_Finalize(error)

contains

  subroutine exchange()
    integer :: halo
    call MPI_Recv(halo, 1, MPI_INTEGER, 0, 99, MPI_COMM_WORLD, MPI_STATUS_IGNORE, error) ! /* receive */
  end subroutine
end program
