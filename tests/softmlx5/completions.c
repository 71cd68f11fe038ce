/* What the adapter tells a client: completion entries, completion events and asynchronous events. */
#include "adapter.h"
#include <fcntl.h>
#include <rdma/ib_user_verbs.h>
#include <string.h>

/* The second word of a CQ's doorbell record arms it. A first arming writes zero there, so the
 * adapter keeps a mark of its own in that word while the CQ is not armed. */
enum { ARM_WORD = 1 };
static const uint32_t disarmed = UINT32_MAX;

void complete(struct qp *qp, uint32_t cq_number, struct mlx5_cqe64 entry, int opcode, int syndrome, bool solicited)
{
    struct cq *cq = find_object(node_of(qp), cq_number, CQ);
    if (!cq)
        return;
    if (syndrome)
        ((struct mlx5_err_cqe *)&entry)->syndrome = syndrome;
    entry.srqn_uidx = htobe32(qp->user_index);
    entry.sop_drop_qpn |= htobe32(qp->object.number);
    bool is_odd_lap = cq->produced & cq->entries;
    entry.op_own = opcode << 4 | is_odd_lap;

    /* The entry fills the end of its slot. Its last byte hands it over, so that is written last. */
    uint64_t slot_end = cq->buffer + (uint64_t)(cq->produced % cq->entries + 1) * cq->stride;
    write_client(qp->object.client, slot_end - sizeof entry, &entry, sizeof entry - 1);
    write_client(qp->object.client, slot_end - 1, &entry.op_own, 1);
    cq->produced++;
    if (solicited || syndrome)
        cq->last_solicited = cq->produced;
}

void disarm(struct cq *cq)
{
    uint64_t address = cq->object.doorbell_address + ARM_WORD * sizeof disarmed;
    write_client(cq->object.client, address, &disarmed, sizeof disarmed);
}

static void raise_event(struct object *object, int pipe, const void *event, size_t size)
{
    if (write(pipe, event, size) > 0)
        object->events++;
}

/* Raises an event if the CQ holds an entry of the kind asked for, past the index it was armed at. */
void notify_if_armed(struct cq *cq)
{
    uint32_t arm = be32toh(cq->object.doorbell[ARM_WORD]);
    uint32_t unseen = (cq->produced - arm) & LOW_24_BITS;
    if (arm == disarmed || unseen == 0)
        return;
    /* Despite its name, this flag asks for solicited entries only. */
    bool wants_solicited = arm & MLX5_CQ_DB_REQ_NOT_SOL;
    bool has_solicited = cq->produced - cq->last_solicited < unseen;
    if (wants_solicited && !has_solicited)
        return;
    disarm(cq);
    struct ib_uverbs_comp_event_desc event = {cq->object.user_handle};
    raise_event(&cq->object, cq->channel, &event, sizeof event);
}

void enter_error_state(struct qp *qp)
{
    if (qp->state != IBV_QPS_ERR && qp->srq && qp->transport == RC) {
        struct ib_uverbs_async_event_desc event = {.element = qp->object.user_handle,
                                                   .event_type = IBV_EVENT_QP_LAST_WQE_REACHED};
        raise_event(&qp->object, qp->object.client->async_events, &event, sizeof event);
    }
    qp->state = IBV_QPS_ERR;
    qp->wait = NOT_WAITING;
}

/* Opens the pipe that the shim made as the client's descriptor `fd`. */
int open_event_pipe(struct client *client, int fd)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", client->thread, fd);
    return fd < 0 ? -1 : open(path, O_RDWR | O_NONBLOCK);
}

/* Takes an object's unread events back out of their pipe, and gives the number that were read. */
uint32_t withdraw_events(struct object *object)
{
    static char queued[1 << 16]; /* all that a pipe holds */
    if (object->events == 0)
        return 0;
    bool is_cq = object->kind == CQ;
    int pipe = is_cq ? ((struct cq *)object)->channel : object->client->async_events;
    size_t size = is_cq ? sizeof(struct ib_uverbs_comp_event_desc) : sizeof(struct ib_uverbs_async_event_desc);
    ssize_t length = read(pipe, queued, sizeof queued);
    for (ssize_t at = 0; at < length; at += size) {
        /* Both kinds of event start with the object's handle. */
        if (memcmp(queued + at, &object->user_handle, sizeof object->user_handle) == 0)
            object->events--;
        else if (write(pipe, queued + at, size) < 0)
            break;
    }
    return object->events;
}
