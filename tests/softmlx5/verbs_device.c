/* The commands that describe the device, a ConnectX-5, and register memory with it.
 * `make-sysfs` gives the same figures. */
#include "verbs.h"

enum { MELLANOX = 0x2c9, CONNECTX_5 = 4119, WIDTH_4X = 2, SPEED_EDR = 32, LINK_UP = 5, SM_LID = 1 };
#define FIRMWARE_16_35_1 (16ull << 32 | 35 << 16 | 1)
#define GUID_BASE 0x0200000000000000

int get_context(struct call *call)
{
    struct mlx5_ib_alloc_ucontext_req_v2 *wanted = DRIVER_DATA(call, ib_uverbs_get_context);
    if (wanted->flags & MLX5_IB_ALLOC_UCTX_DEVX)
        return EOPNOTSUPP;
    call->client->async_events = open_event_pipe(call->client, call->event_fd);
    struct ib_uverbs_get_context_resp core = {.async_fd = call->event_fd, .num_comp_vectors = 1};
    struct mlx5_ib_alloc_ucontext_resp driver = {
        .response_length = sizeof driver,
        .qp_tab_size = MAX_OBJECTS,
        .cache_line_size = 64,
        .max_sq_desc_sz = MAX_WQE,
        .max_rq_desc_sz = MAX_RECEIVE_WQE,
        .max_send_wqebb = MAX_QUEUE,
        .max_recv_wr = MAX_QUEUE,
        .max_srq_recv_wr = MAX_QUEUE,
        .num_ports = 1,
        .cqe_version = 1,
        .cmds_supp_uhw = MLX5_USER_CMDS_SUPP_UHW_QUERY_DEVICE,
        .bf_reg_size = 512,
        .tot_bfregs = 16,
        .num_dyn_bfregs = 1024,
        .log_uar_size = 12,
        .num_uars_per_page = 1,
    };
    return RESPOND_WITH_DRIVER_DATA(call, core, driver);
}

int query_device(struct call *call)
{
    uint64_t guid = htobe64(GUID_BASE + call->client->node->lid);
    struct ib_uverbs_query_device_resp device = {
        .fw_ver = FIRMWARE_16_35_1,
        .node_guid = guid,
        .sys_image_guid = guid,
        .vendor_id = MELLANOX,
        .vendor_part_id = CONNECTX_5,
        .device_cap_flags = IBV_DEVICE_RC_RNR_NAK_GEN | IBV_DEVICE_SYS_IMAGE_GUID,
        .atomic_cap = IBV_ATOMIC_HCA,
        .page_size_cap = ~0xfffull,
        .phys_port_cnt = 1,
        .max_pkeys = 1,
        .max_pd = 1 << 17,
        .max_mr = 1 << 19,
        .max_mr_size = UINT64_MAX,
        .max_cq = 1 << 17,
        .max_cqe = (1 << 22) - 1,
        .max_qp = 1 << 17,
        .max_qp_wr = MAX_QUEUE,
        .max_sge = 30,
        .max_sge_rd = 30,
        .max_qp_rd_atom = 16,
        .max_qp_init_rd_atom = 16,
        .max_res_rd_atom = 1 << 21,
        .max_ah = INT32_MAX,
        .max_srq = 1 << 17,
        .max_srq_wr = MAX_QUEUE - 1,
        .max_srq_sge = MAX_RECEIVE_WQE / SEGMENT - 1,
    };
    struct ib_uverbs_ex_query_device_resp core = {.base = device};
    core.response_length = MIN(sizeof core, call->core_response_size);
    return RESPOND(call, core);
}

int query_port(struct call *call)
{
    if (BODY(call, ib_uverbs_query_port)->port_num != 1)
        return EINVAL;
    struct ib_uverbs_query_port_resp core = {
        .lid = call->client->node->lid,
        .sm_lid = SM_LID,
        .link_layer = IBV_LINK_LAYER_INFINIBAND,
        .state = IBV_PORT_ACTIVE,
        .phys_state = LINK_UP,
        .active_width = WIDTH_4X,
        .active_speed = SPEED_EDR,
        .max_mtu = IBV_MTU_4096,
        .active_mtu = IBV_MTU_4096,
        .max_msg_sz = MAX_MESSAGE,
        .max_vl_num = 3,
        .gid_tbl_len = 1,
        .pkey_tbl_len = 1,
    };
    return RESPOND(call, core);
}

int alloc_pd(struct call *call)
{
    struct object *pd = create_object(call->client, PD, sizeof *pd);
    return RESPOND_WITH_DRIVER_DATA(call, pd->number, pd->number);
}

int reg_mr(struct call *call)
{
    struct ib_uverbs_reg_mr *wanted = BODY(call, ib_uverbs_reg_mr);
    if (wanted->access_flags & IBV_ACCESS_ON_DEMAND)
        return EOPNOTSUPP;
    struct mr *mr = create_object(call->client, MR, sizeof *mr);
    mr->start = wanted->start;
    mr->length = wanted->length;
    mr->iova = wanted->hca_va;
    mr->access = wanted->access_flags;
    uint32_t key = mr->object.number << KEY_SHIFT;
    struct ib_uverbs_reg_mr_resp core = {.mr_handle = mr->object.number, .lkey = key, .rkey = key};
    return RESPOND(call, core);
}
