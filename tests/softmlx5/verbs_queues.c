/* The commands that make and change CQs, SRQs and QPs. The client allocates their buffers. */
#include "verbs.h"
#include <string.h>

/* What UCX takes for the last completed index of a new queue. */
enum { NONE_COMPLETED = UINT16_MAX };

int create_cq(struct call *call)
{
    struct ib_uverbs_create_cq *wanted = BODY(call, ib_uverbs_create_cq);
    struct mlx5_ib_create_cq *driver = DRIVER_DATA(call, ib_uverbs_create_cq);
    struct cq *cq = create_object(call->client, CQ, sizeof *cq);
    cq->object.user_handle = wanted->user_handle;
    cq->object.doorbell_address = driver->db_addr;
    cq->buffer = driver->buf_addr;
    cq->entries = wanted->cqe + 1;
    cq->stride = driver->cqe_size;
    cq->channel = open_event_pipe(call->client, wanted->comp_channel);
    disarm(cq);
    struct ib_uverbs_create_cq_resp core = {.cq_handle = cq->object.number, .cqe = wanted->cqe};
    return RESPOND_WITH_DRIVER_DATA(call, core, cq->object.number);
}

int create_srq(struct call *call)
{
    struct ib_uverbs_create_srq *wanted = BODY(call, ib_uverbs_create_srq);
    struct mlx5_ib_create_srq *driver = DRIVER_DATA(call, ib_uverbs_create_srq);
    /* A receive is a link and then its data segments, in a slot whose size is a power of two. */
    uint64_t receive_size = SEGMENT * (1ull + wanted->max_sge);
    if (receive_size > MAX_RECEIVE_WQE)
        return EINVAL;
    struct srq *srq = create_object(call->client, SRQ, sizeof *srq);
    srq->object.doorbell_address = driver->db_addr;
    srq->rq = (struct rq){.buffer = driver->buf_addr, .entries = wanted->max_wr + 1, .stride = 2 * SEGMENT};
    while (srq->rq.stride < receive_size)
        srq->rq.stride *= 2;
    struct ib_uverbs_create_srq_resp core = {
        .srq_handle = srq->object.number,
        .srqn = srq->object.number,
        .max_wr = wanted->max_wr,
        .max_sge = wanted->max_sge,
    };
    return RESPOND_WITH_DRIVER_DATA(call, core, srq->object.number);
}

/* Gives -1 for a kind of QP that is not emulated. */
static int transport_of(const struct ib_uverbs_create_qp *wanted, const struct mlx5_ib_create_qp *driver)
{
    if (driver->flags & MLX5_QP_FLAG_TYPE_DCT)
        return DCT;
    if (driver->flags & MLX5_QP_FLAG_TYPE_DCI)
        return DCI;
    if (wanted->qp_type == IBV_QPT_UD)
        return UD;
    return wanted->qp_type == IBV_QPT_RC ? RC : -1;
}

int create_qp(struct call *call)
{
    struct ib_uverbs_create_qp *wanted = BODY(call, ib_uverbs_create_qp);
    struct mlx5_ib_create_qp *driver = DRIVER_DATA(call, ib_uverbs_create_qp);
    int transport = transport_of(wanted, driver);
    uint64_t receive_size = 1ull << MIN(driver->rq_wqe_shift, 32);
    if (transport < 0 || driver->flags & MLX5_QP_FLAG_SIGNATURE || receive_size > MAX_RECEIVE_WQE)
        return EOPNOTSUPP;

    struct qp *qp = create_object(call->client, QP, sizeof *qp);
    qp->object.user_handle = wanted->user_handle;
    qp->object.doorbell_address = driver->db_addr;
    qp->transport = transport;
    qp->state = IBV_QPS_RESET;
    qp->send_cq = wanted->send_cq_handle;
    qp->recv_cq = wanted->recv_cq_handle;
    qp->srq = wanted->is_srq ? wanted->srq_handle : 0;
    qp->user_index = driver->uidx;
    qp->dc_key = driver->access_key;
    /* One buffer holds the receive queue and then the send queue. */
    qp->rq = (struct rq){.buffer = driver->buf_addr, .entries = driver->rq_wqe_count, .stride = receive_size};
    qp->sq = driver->buf_addr + driver->rq_wqe_count * receive_size;
    qp->sq_blocks = driver->sq_wqe_count;
    qp->last_completed = NONE_COMPLETED;

    struct ib_uverbs_create_qp_resp core = {
        .qp_handle = qp->object.number,
        .qpn = qp->object.number,
        .max_send_wr = wanted->max_send_wr,
        .max_recv_wr = wanted->max_recv_wr,
        .max_send_sge = wanted->max_send_sge,
        .max_recv_sge = wanted->max_recv_sge,
        .max_inline_data = wanted->max_inline_data,
    };
    /* Register 0 has no BlueFlame. */
    struct mlx5_ib_create_qp_resp driver_response = {.bfreg_index = 1};
    return RESPOND_WITH_DRIVER_DATA(call, core, driver_response);
}

static void change_state(struct qp *qp, enum ibv_qp_state state)
{
    if (state == IBV_QPS_ERR)
        enter_error_state(qp);
    if (state == IBV_QPS_RESET) {
        memset(qp->object.doorbell, 0, sizeof qp->object.doorbell);
        qp->executed = 0;
        qp->last_completed = NONE_COMPLETED;
        qp->rq.consumed = 0;
        qp->wait = NOT_WAITING;
    }
    qp->state = state;
}

int modify_qp(struct call *call)
{
    struct ib_uverbs_modify_qp *wanted = (void *)call->body;
    struct qp *qp = own_object(call, wanted->qp_handle, QP);
    if (!qp || (wanted->attr_mask & IBV_QP_STATE && wanted->qp_state > IBV_QPS_ERR))
        return EINVAL;
    if (wanted->attr_mask & IBV_QP_AV)
        qp->peer_lid = wanted->dest.dlid;
    if (wanted->attr_mask & IBV_QP_DEST_QPN)
        qp->peer_qp = wanted->dest_qp_num;
    if (wanted->attr_mask & IBV_QP_QKEY)
        qp->qkey = wanted->qkey;
    if (wanted->attr_mask & IBV_QP_TIMEOUT)
        qp->timeout = MIN(wanted->timeout, 31);
    if (wanted->attr_mask & IBV_QP_RETRY_CNT)
        qp->retry_limit = wanted->retry_cnt;
    if (wanted->attr_mask & IBV_QP_RNR_RETRY)
        qp->rnr_limit = wanted->rnr_retry;
    if (wanted->attr_mask & IBV_QP_STATE)
        change_state(qp, wanted->qp_state);
    struct ib_uverbs_ex_modify_qp_resp core = {.response_length = sizeof core};
    struct mlx5_ib_modify_qp_resp driver = {.response_length = sizeof driver, .dctn = qp->object.number};
    return RESPOND_WITH_DRIVER_DATA(call, core, driver);
}

int query_qp(struct call *call)
{
    struct qp *qp = own_object(call, BODY(call, ib_uverbs_query_qp)->qp_handle, QP);
    if (!qp)
        return EINVAL;
    struct ib_uverbs_query_qp_resp core = {
        .dest = {.dlid = qp->peer_lid, .port_num = 1},
        .dest_qp_num = qp->peer_qp,
        .qkey = qp->qkey,
        .qp_state = qp->state,
        .cur_qp_state = qp->state,
        .path_mtu = IBV_MTU_4096,
        .port_num = 1,
        .timeout = qp->timeout,
        .retry_cnt = qp->retry_limit,
        .rnr_retry = qp->rnr_limit,
    };
    return RESPOND(call, core);
}
