/* Carries out one work request: finds its target, retries while that does not answer, and moves the data. */
#include "adapter.h"
#include <math.h>
#include <string.h>

#define RNR_DELAY 1e-3
#define ACK_TIMEOUT_UNIT 4.096e-6
enum { RNR_FOREVER = 7, HEADER_WORDS = 7 };

enum operation { SEND, WRITE, READ, ATOMIC, UNSUPPORTED };

/* The message under way. Only the pages that a message has used take memory. */
static char buffer[GRH + MAX_MESSAGE];
static char *const payload = buffer + GRH;

static enum operation operation_of(const struct wqe *wqe)
{
    switch (wqe->opcode) {
    case MLX5_OPCODE_SEND:
    case MLX5_OPCODE_SEND_IMM: return SEND;
    case MLX5_OPCODE_RDMA_WRITE:
    case MLX5_OPCODE_RDMA_WRITE_IMM: return WRITE;
    case MLX5_OPCODE_RDMA_READ: return READ;
    case MLX5_OPCODE_ATOMIC_CS:
    case MLX5_OPCODE_ATOMIC_FA: return ATOMIC;
    default: return UNSUPPORTED;
    }
}

static bool accepts(const struct qp *to, const struct qp *from, const struct mlx5_wqe_av *address)
{
    if (to->state != IBV_QPS_RTR && to->state != IBV_QPS_RTS)
        return false;
    switch (from->transport) {
    case RC: return to->transport == RC && to->peer_lid == node_of(from)->lid && to->peer_qp == from->object.number;
    case UD: return to->transport == UD && to->qkey == be32toh(address->key.qkey.qkey);
    default: return to->transport == DCT && to->dc_key == be64toh(address->key.dc_key);
    }
}

/* The QP that takes this request, or NULL if its packets get nowhere. On UD and DC the request
 * holds the address, which this uses up. */
static struct qp *route(struct qp *qp, struct wqe *wqe)
{
    const struct mlx5_wqe_av *address = (const void *)wqe->at;
    if (qp->transport != RC) {
        qp->peer_lid = be16toh(address->rlid);
        qp->peer_qp = be32toh(address->dqp_dct) & LOW_24_BITS;
        wqe->at += be32toh(address->dqp_dct) & MLX5_EXTENDED_UD_AV ? sizeof *address : SEGMENT;
    }
    struct qp *to = find_object(node_with_lid(qp->peer_lid), qp->peer_qp, QP);
    if (!to || fault_of(qp) == DROP || fault_of(to) == DROP)
        return NULL;
    return accepts(to, qp, address) ? to : NULL;
}

/* `to` is NULL for packets that are lost. */
static void count_packets(const struct qp *from, const struct qp *to, uint64_t length)
{
    uint64_t packets = MAX(1, howmany(length, MTU));
    uint64_t words = length / 4 + HEADER_WORDS * packets;
    node_of(from)->counters.sent_packets += packets;
    node_of(from)->counters.sent_words += words;
    if (to) {
        node_of(to)->counters.received_packets += packets;
        node_of(to)->counters.received_words += words;
    }
}

/* Leaves the request in its queue, and counts a retry each time that its timer has run out.
 * `to` is a target that has no receive posted, or NULL if none answers. */
static int retry(struct qp *qp, const struct qp *to)
{
    enum wait why = to ? NO_RECEIVE : NO_ACK;
    if (qp->wait != why) {
        qp->wait = why;
        qp->retries = 0;
    } else if (now < qp->retry_at) {
        return LATER;
    } else {
        qp->retries++;
        count_packets(qp, to, 0);
        if (to) {
            count_packets(to, qp, 0);
            node_of(to)->counters.out_of_buffer++;
            node_of(qp)->counters.rnr_naks++;
        } else {
            node_of(qp)->counters.ack_timeouts++;
        }
    }

    if (why == NO_RECEIVE) {
        qp->retry_at = now + RNR_DELAY;
        return qp->rnr_limit != RNR_FOREVER && qp->retries > qp->rnr_limit ? SYNDROME(RNR_RETRY_EXC) : LATER;
    }
    qp->retry_at = qp->timeout ? now + ACK_TIMEOUT_UNIT * (1u << qp->timeout) : INFINITY;
    return qp->retries > qp->retry_limit ? SYNDROME(TRANSPORT_RETRY_EXC) : LATER;
}

/* UD has no retries: the packet is gone, and the request completes all the same. */
static int lose_datagram(const struct qp *qp, const struct qp *to)
{
    count_packets(qp, to, 0);
    if (to)
        node_of(to)->counters.out_of_buffer++;
    return DONE;
}

/* Leaves the old value in the payload. */
static bool apply_atomic(struct qp *to, const struct wqe *wqe, const struct mlx5_wqe_raddr_seg *remote)
{
    const struct mlx5_wqe_atomic_seg *operands = (const void *)(remote + 1);
    uint64_t old, new = be64toh(operands->swap_add);
    if (!access_region(to, remote->rkey, remote->raddr, &old, sizeof old, IBV_ACCESS_REMOTE_ATOMIC))
        return false;
    bool adds = wqe->opcode == MLX5_OPCODE_ATOMIC_FA;
    if (adds)
        new += old;
    if (adds || old == be64toh(operands->compare))
        access_region(to, remote->rkey, remote->raddr, &new, sizeof new, IBV_ACCESS_LOCAL_WRITE);
    memcpy(payload, &old, sizeof old);
    return true;
}

static bool access_remote(struct qp *to, const struct wqe *wqe, const struct mlx5_wqe_raddr_seg *remote)
{
    switch (operation_of(wqe)) {
    case WRITE: return access_region(to, remote->rkey, remote->raddr, payload, wqe->length, IBV_ACCESS_REMOTE_WRITE);
    case READ: return access_region(to, remote->rkey, remote->raddr, payload, wqe->length, IBV_ACCESS_REMOTE_READ);
    case ATOMIC: return apply_atomic(to, wqe, remote);
    default: return true;
    }
}

/* `rq` holds the receive for a request that needs one. */
static int move_data(struct qp *qp, struct qp *to, struct rq *rq, struct wqe *wqe)
{
    enum operation operation = operation_of(wqe);
    bool returns_data = operation == READ || operation == ATOMIC;
    const struct mlx5_wqe_raddr_seg *remote = (const void *)wqe->at;
    if (operation != SEND)
        wqe->at += sizeof *remote;
    if (operation == ATOMIC)
        wqe->at += sizeof(struct mlx5_wqe_atomic_seg);

    int64_t length = gather(qp, wqe, returns_data ? NULL : payload);
    if (length < 0)
        return SYNDROME(LOCAL_PROT);
    wqe->length = length;
    count_packets(qp, to, returns_data ? 0 : length);
    if (!access_remote(to, wqe, remote))
        return SYNDROME(REMOTE_ACCESS);
    if (returns_data) {
        count_packets(to, qp, length);
        return scatter(qp, wqe->at, wqe->end, payload, length);
    }
    return rq ? deliver(qp, to, rq, wqe, payload) : DONE;
}

int execute(struct qp *qp, struct wqe *wqe)
{
    if (qp->state == IBV_QPS_ERR)
        return SYNDROME(WR_FLUSH);
    if (qp->fail_next) {
        qp->fail_next = false;
        return SYNDROME(TRANSPORT_RETRY_EXC);
    }
    if (fault_of(qp) == HOLD)
        return LATER;
    if (wqe->opcode == MLX5_OPCODE_NOP)
        return DONE;
    enum operation operation = operation_of(wqe);
    if (operation == UNSUPPORTED || (qp->transport == UD && operation != SEND))
        return SYNDROME(LOCAL_QP_OP);

    struct qp *to = route(qp, wqe);
    bool needs_receive = operation == SEND || wqe->opcode == MLX5_OPCODE_RDMA_WRITE_IMM;
    struct rq *rq = to && needs_receive ? posted_receive(to) : NULL;
    if (to && (rq || !needs_receive)) {
        int outcome = move_data(qp, to, rq, wqe);
        if (outcome == DONE || !to->object.client->has_exited)
            return outcome;
        /* A dead peer sends no error. It just does not answer. */
        to = NULL;
    }
    return qp->transport == UD ? lose_datagram(qp, to) : retry(qp, to);
}
