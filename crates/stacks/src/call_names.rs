//! What a library's function says of the rank that has called it.

use model::report::CallKind;

/// The last is that of Open MPI's own functions to which `MPI_Finalize` and the like jump, leaving no frame.
const MPI_PREFIXES: [&str; 3] = ["mpi_", "pmpi_", "ompi_mpi_"];
/// The MPI calls that return only once other ranks have done their part, by how their names begin.
const MPI_BLOCKING: &str = "send ssend bsend rsend recv mrecv probe mprobe wait barrier bcast gather scatter allgather \
    allreduce alltoall reduce scan exscan neighbor_ file_ init finalize comm_dup comm_split comm_create \
    comm_disconnect cart_create cart_sub graph_create dist_graph_create intercomm_ win_fence win_wait win_start \
    win_complete win_create win_allocate win_free";
/// Those among them that return at once.
const MPI_LOCAL: &str = "initialized finalized reduce_local";
/// These wait for another job.
const MPI_OUTSIDE: &str = "comm_accept comm_connect comm_join comm_spawn lookup_name";

/// `MPI_Recv` for that, `PMPI_Recv`, and Fortran's `mpi_recv_`, `MPI_RECV` and `mpi_recv_f08_`.
pub fn mpi_name(function: &str) -> Option<String> {
    let lower = function.to_lowercase();
    let name = MPI_PREFIXES.iter().find_map(|prefix| lower.strip_prefix(prefix))?.trim_end_matches('_');
    let name = name.split("_f08").next()?.trim_end_matches("_f");
    let (first, rest) = name.split_at_checked(1)?;
    Some(format!("MPI_{}{rest}", first.to_uppercase()))
}

/// PyTorch has its communication code in the same library as the rest.
pub fn is_of_torch_distributed(function: &str) -> bool {
    function.starts_with("c10d::") || function.starts_with("gloo::")
}

/// CUDA's runtime is linked into the program by default.
pub fn is_of_static_cuda(function: &str) -> bool {
    let is_api = function.strip_prefix("cuda").is_some_and(|rest| rest.starts_with(char::is_uppercase));
    is_api || function.starts_with("__cudart") || function.starts_with("libcudart_static_")
}

/// A call that is not known to block is a `Poll`, so its return is never taken for progress.
pub fn kind_of_communication(call: Option<&str>) -> CallKind {
    let Some(call) = call else { return CallKind::Poll };
    let Some(name) = call.strip_prefix("MPI_").map(str::to_lowercase) else {
        let method = call.rsplit("::").next().unwrap_or_default();
        let blocks = is_of_torch_distributed(call) && (method.starts_with("wait") || method == "synchronize");
        return if blocks { CallKind::Communication } else { CallKind::Poll };
    };
    let is_among = |list: &str| list.split(' ').any(|start| name.starts_with(start));
    if is_among(MPI_OUTSIDE) {
        CallKind::Wait
    } else if is_among(MPI_BLOCKING) && !is_among(MPI_LOCAL) {
        CallKind::Communication
    } else {
        CallKind::Poll
    }
}

/// A program may repeat any other call into a GPU runtime while it hangs, as it does `cudaEventQuery`.
pub fn waits_for_gpu(call: Option<&str>) -> bool {
    call.is_none_or(|call| !["Query", "Get", "Peek", "SetDevice"].iter().any(|part| call.contains(part)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_binding_gives_the_same_name() {
        for function in ["MPI_Recv", "PMPI_Recv", "mpi_recv_", "pmpi_recv__", "MPI_RECV", "mpi_recv_f08ts_"] {
            assert_eq!(mpi_name(function).as_deref(), Some("MPI_Recv"), "{function}");
        }
        assert_eq!(mpi_name("ompi_mpi_finalize").as_deref(), Some("MPI_Finalize"));
        assert_eq!((mpi_name("MPIR_Wait"), mpi_name("mpi_")), (None, None));
    }

    #[test]
    fn only_a_call_that_needs_other_ranks_shows_progress_by_returning() {
        use CallKind::*;
        for (call, kind) in [
            ("MPI_Waitall", Communication),
            ("MPI_File_write_all", Communication),
            ("c10d::Work::wait", Communication),
            ("MPI_Test", Poll),
            ("MPI_Iprobe", Poll),
            ("MPI_Wtime", Poll),
            ("MPI_Initialized", Poll),
            ("MPI_Win_lock", Poll),
            ("c10d::Work::isCompleted", Poll),
            ("ucp_worker_progress", Poll),
            ("MPI_Comm_accept", Wait),
        ] {
            assert_eq!(kind_of_communication(Some(call)), kind, "{call}");
        }
    }
}
