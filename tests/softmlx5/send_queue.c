/* Reads doorbells, takes work requests from send queues, and completes them. */
#include "adapter.h"
#include <limits.h>
#include <sys/uio.h>

/* Requests that a QP may finish in one turn. */
enum { BURST = 64 };
enum { SEGMENT_COUNT_MASK = 0x3f };

static uint16_t posted(const struct qp *qp) { return be32toh(qp->object.doorbell[MLX5_SND_DBR]); }
static bool is_signalled(const struct wqe *wqe) { return wqe->control.fm_ce_se & MLX5_WQE_CTRL_CQ_UPDATE; }

/* Copies the request that starts at this block. It may wrap around the end of the queue. */
static bool fetch(struct qp *qp, uint16_t index, struct wqe *wqe)
{
    wqe->blocks = 1;
    for (unsigned i = 0; i < wqe->blocks; i++) {
        uint64_t from = qp->sq + (index + i) % qp->sq_blocks * BLOCK;
        if (!read_client(qp->object.client, from, wqe->bytes + i * BLOCK, BLOCK))
            return false;
        unsigned size = (be32toh(wqe->control.qpn_ds) & SEGMENT_COUNT_MASK) * SEGMENT;
        wqe->end = wqe->bytes + size;
        wqe->blocks = MAX(1, howmany(size, BLOCK));
    }
    wqe->at = wqe->bytes + sizeof wqe->control;
    wqe->opcode = be32toh(wqe->control.opmod_idx_opcode);
    wqe->length = 0;
    return true;
}

unsigned queued_blocks(const struct qp *qp) { return (uint16_t)(posted(qp) - qp->executed); }

/* How many of the queued requests ask for a completion. */
unsigned queued_signalled(struct qp *qp)
{
    unsigned count = 0;
    struct wqe wqe;
    for (unsigned at = 0; at < queued_blocks(qp) && fetch(qp, qp->executed + at, &wqe); at += wqe.blocks)
        count += is_signalled(&wqe);
    return count;
}

static void finish(struct qp *qp, const struct wqe *wqe, int syndrome)
{
    if (syndrome && qp->state != IBV_QPS_ERR) {
        fprintf(stderr, "softmlx5: node %d, QP %#x fails: opcode %#x, syndrome %#x\n", node_of(qp)->lid,
                qp->object.number, wqe->opcode, syndrome);
        enter_error_state(qp);
        /* At once, as the program may end of this. */
        node_of(qp)->counters.retries_exceeded += syndrome == SYNDROME(TRANSPORT_RETRY_EXC);
        publish_counters(node_of(qp));
    }
    if (syndrome || is_signalled(wqe)) {
        struct mlx5_cqe64 entry = {
            .byte_cnt = htobe32(wqe->length),
            .sop_drop_qpn = htobe32((uint32_t)wqe->opcode << 24),
            .wqe_counter = htobe16(qp->executed),
        };
        complete(qp, qp->send_cq, entry, syndrome ? MLX5_CQE_REQ_ERR : MLX5_CQE_REQ, syndrome, false);
        qp->last_completed = qp->executed;
        qp->completions++;
    }
    qp->executed += wqe->blocks;
    qp->requests++;
    qp->wait = NOT_WAITING;
}

static bool run_qp(struct qp *qp)
{
    int finished = 0;
    struct wqe wqe;
    while (finished < BURST && queued_blocks(qp) > 0 && fetch(qp, qp->executed, &wqe)) {
        int outcome = execute(qp, &wqe);
        if (outcome == LATER)
            break;
        finish(qp, &wqe, outcome);
        finished++;
    }
    if (qp->state == IBV_QPS_ERR)
        flush_receives(qp);
    return finished > 0;
}

static bool has_doorbell_to_watch(const struct object *object)
{
    if (object->kind == CQ)
        return ((const struct cq *)object)->channel >= 0;
    const struct qp *qp = (const void *)object;
    return object->kind == QP && qp->sq_blocks && (qp->state == IBV_QPS_RTS || qp->state == IBV_QPS_ERR);
}

/* One turn for each of a client's queues. Tells whether a request was finished. */
bool run_client(struct client *client)
{
    bool worked = false;
    for (struct object *object = client->objects; object;) {
        /* One system call reads a whole batch of doorbells. */
        struct object *batch[IOV_MAX];
        struct iovec here[IOV_MAX], there[IOV_MAX];
        int count = 0;
        for (; object && count < IOV_MAX; object = object->next) {
            if (!has_doorbell_to_watch(object))
                continue;
            here[count] = (struct iovec){object->doorbell, sizeof object->doorbell};
            there[count] = (struct iovec){(void *)object->doorbell_address, sizeof object->doorbell};
            batch[count++] = object;
        }
        size_t read = read_client_ranges(client, here, there, count) / sizeof object->doorbell;
        for (size_t i = 0; i < read; i++) {
            if (batch[i]->kind == QP)
                worked |= run_qp((struct qp *)batch[i]);
            else
                notify_if_armed((struct cq *)batch[i]);
        }
    }
    return worked;
}
