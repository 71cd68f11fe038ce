/* The receiving side: receive queues and SRQs. */
#include "adapter.h"

static bool has_receive(const struct object *owner, const struct rq *rq)
{
    return rq->entries && (uint16_t)be32toh(owner->doorbell[MLX5_RCV_DBR]) != rq->consumed;
}

/* The queue that holds a QP's next receive, or NULL if none is posted. */
struct rq *posted_receive(struct qp *qp)
{
    struct srq *srq = find_object(node_of(qp), qp->srq, SRQ);
    struct object *owner = srq ? &srq->object : &qp->object;
    struct rq *rq = srq ? &srq->rq : &qp->rq;
    if (!has_receive(owner, rq))
        read_client(owner->client, owner->doorbell_address, owner->doorbell, sizeof owner->doorbell[MLX5_RCV_DBR]);
    return has_receive(owner, rq) ? rq : NULL;
}

static int completion_opcode(const struct wqe *wqe)
{
    switch (wqe->opcode) {
    case MLX5_OPCODE_RDMA_WRITE_IMM: return MLX5_CQE_RESP_WR_IMM;
    case MLX5_OPCODE_SEND_IMM: return MLX5_CQE_RESP_SEND_IMM;
    default: return MLX5_CQE_RESP_SEND;
    }
}

/* Uses up one of the target's receives, with the payload in it unless that was an RDMA write.
 * There must be room for a GRH before `payload`. Gives the outcome for the sender. */
int deliver(struct qp *from, struct qp *to, struct rq *rq, const struct wqe *wqe, char *payload)
{
    _Alignas(8) char slot[MAX_RECEIVE_WQE] = "";
    const char *segments = slot;
    uint16_t index = to->srq ? rq->head : rq->consumed;
    read_client(to->object.client, rq->buffer + index % rq->entries * rq->stride, slot, rq->stride);
    rq->consumed++;
    if (to->srq) {
        rq->head = be16toh(((struct mlx5_wqe_srq_next_seg *)slot)->next_wqe_index);
        segments += SEGMENT;
    }

    int opcode = completion_opcode(wqe);
    size_t header = to->transport == UD ? GRH : 0;
    size_t size = header + wqe->length;
    int error = DONE;
    if (opcode != MLX5_CQE_RESP_WR_IMM)
        error = scatter(to, segments, slot + rq->stride, payload - header, size);

    struct mlx5_cqe64 entry = {
        .slid = htobe16(node_of(from)->lid),
        .flags_rqpn = htobe32(from->object.number),
        .byte_cnt = htobe32(size),
        .imm_inval_pkey = opcode == MLX5_CQE_RESP_SEND ? 0 : wqe->control.imm,
        .wqe_counter = htobe16(index),
    };
    bool solicited = wqe->control.fm_ce_se & MLX5_WQE_CTRL_SOLICITED;
    complete(to, to->recv_cq, entry, error ? MLX5_CQE_RESP_ERR : opcode, error, solicited);
    if (!error)
        return DONE;
    enter_error_state(to);
    return from->transport == UD ? DONE : SYNDROME(REMOTE_INVAL_REQ);
}

/* A QP in the error state hands its own receives back. An SRQ keeps them for its other QPs. */
void flush_receives(struct qp *qp)
{
    while (!qp->srq && posted_receive(qp)) {
        struct mlx5_cqe64 entry = {.wqe_counter = htobe16(qp->rq.consumed++)};
        complete(qp, qp->recv_cq, entry, MLX5_CQE_RESP_ERR, SYNDROME(WR_FLUSH), false);
    }
}
