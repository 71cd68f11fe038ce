/* Decodes a uverbs command, hands it on, and writes the response into the client. */
#include "verbs.h"
#include <string.h>

enum { MAX_BODY = 512, MAX_RESPONSE = 1024 };

int respond(struct call *call, const void *core, size_t core_size, const void *driver, size_t driver_size)
{
    /* Twice the limit, so that driver data fits wherever the client wants it. */
    char bytes[2 * MAX_RESPONSE] = "";
    size_t driver_at = call->extended ? call->core_response_size : core_size;
    if (call->response_size > MAX_RESPONSE)
        return EINVAL;
    memcpy(bytes, core, MIN(core_size, driver_at));
    if (driver)
        memcpy(bytes + driver_at, driver, driver_size);
    return write_client(call->client, call->response, bytes, call->response_size) ? 0 : EFAULT;
}

void *own_object(struct call *call, uint32_t number, enum kind kind)
{
    struct object *object = find_object(call->client->node, number, kind);
    return object && object->client == call->client ? object : NULL;
}

static int destroy(struct call *call, enum kind kind)
{
    struct object *object = own_object(call, *(uint32_t *)call->body, kind);
    if (!object)
        return EINVAL;
    /* Every such response starts with the number of events that the client has read. */
    uint32_t response[2] = {withdraw_events(object), 0};
    destroy_object(object);
    return RESPOND(call, response);
}

static struct call decode(struct client *client, struct request *request)
{
    struct ib_uverbs_cmd_hdr *header = (void *)request->bytes;
    struct call call = {.client = client, .event_fd = request->event_fd};
    if (header->command & IB_USER_VERBS_CMD_FLAG_EXTENDED) {
        /* The extended form counts in words of 8 bytes, and the plain form in words of 4. */
        struct ib_uverbs_ex_cmd_hdr *extension = (void *)(header + 1);
        call.extended = true;
        call.body = (char *)(extension + 1);
        call.body_size = MIN(8 * header->in_words, MAX_BODY);
        call.response = extension->response;
        call.core_response_size = 8 * header->out_words;
        call.response_size = 8 * (header->out_words + extension->provider_out_words);
        return call;
    }
    call.body = (char *)(header + 1);
    call.response_size = 4 * header->out_words;
    if (call.response_size > 0) {
        call.response = *(uint64_t *)call.body;
        call.body += sizeof call.response;
    }
    return call;
}

int serve_verb(struct client *client, struct request *request)
{
    uint32_t command = ((struct ib_uverbs_cmd_hdr *)request->bytes)->command;
    struct call call = decode(client, request);
    switch (command & IB_USER_VERBS_CMD_COMMAND_MASK) {
    case IB_USER_VERBS_CMD_GET_CONTEXT: return get_context(&call);
    case IB_USER_VERBS_CMD_QUERY_DEVICE: return query_device(&call);
    case IB_USER_VERBS_CMD_QUERY_PORT: return query_port(&call);
    case IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL: return RESPOND(&call, call.event_fd);
    case IB_USER_VERBS_CMD_ALLOC_PD: return alloc_pd(&call);
    case IB_USER_VERBS_CMD_REG_MR: return reg_mr(&call);
    case IB_USER_VERBS_CMD_CREATE_CQ: return create_cq(&call);
    case IB_USER_VERBS_CMD_CREATE_SRQ: return create_srq(&call);
    case IB_USER_VERBS_CMD_CREATE_QP: return create_qp(&call);
    case IB_USER_VERBS_CMD_MODIFY_QP: return modify_qp(&call);
    case IB_USER_VERBS_CMD_QUERY_QP: return query_qp(&call);
    case IB_USER_VERBS_CMD_DEALLOC_PD: return destroy(&call, PD);
    case IB_USER_VERBS_CMD_DEREG_MR: return destroy(&call, MR);
    case IB_USER_VERBS_CMD_DESTROY_CQ: return destroy(&call, CQ);
    case IB_USER_VERBS_CMD_DESTROY_SRQ: return destroy(&call, SRQ);
    case IB_USER_VERBS_CMD_DESTROY_QP: return destroy(&call, QP);
    }
    fprintf(stderr, "softmlx5: pid %d: command %#x is not emulated\n", client->pid, command);
    return EOPNOTSUPP;
}
