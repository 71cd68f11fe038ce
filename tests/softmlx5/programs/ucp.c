#include "ucp.h"
#include <err.h>
#include <poll.h>
#include <stdio.h>
#include <time.h>

enum { TAG = 1 };

void check(ucs_status_t status, const char *what)
{
    if (status != UCS_OK)
        errx(1, "%s: %s", what, ucs_status_string(status));
}

double seconds_now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

ucp_context_h open_context(bool spin)
{
    ucp_context_h context;
    ucp_params_t params = {.field_mask = UCP_PARAM_FIELD_FEATURES,
                           .features = UCP_FEATURE_TAG | (spin ? 0 : UCP_FEATURE_WAKEUP)};
    check(ucp_init(&params, NULL, &context), "ucp_init");
    return context;
}

void open_worker(struct worker *worker, ucp_context_h context, bool spin)
{
    *worker = (struct worker){.event_fd = -1};
    check(ucp_worker_create(context, &(ucp_worker_params_t){0}, &worker->handle), "ucp_worker_create");
    if (!spin)
        check(ucp_worker_get_efd(worker->handle, &worker->event_fd), "ucp_worker_get_efd");
}

void close_worker(struct worker *worker)
{
    if (worker->receive)
        ucp_request_cancel(worker->handle, worker->receive);
    ucp_worker_destroy(worker->handle);
}

static void on_endpoint_error(void *worker, ucp_ep_h endpoint, ucs_status_t status)
{
    (void)endpoint;
    ((struct worker *)worker)->errors++;
    fprintf(stderr, "endpoint failed: %s\n", ucs_status_string(status));
}

ucp_ep_h open_endpoint(struct worker *worker, const ucp_address_t *address, bool handle_errors)
{
    ucp_ep_h endpoint;
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    if (handle_errors) {
        params.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
        params.err_mode = UCP_ERR_HANDLING_MODE_PEER;
        params.err_handler = (ucp_err_handler_t){on_endpoint_error, worker};
    }
    check(ucp_ep_create(worker->handle, &params, &endpoint), "ucp_ep_create");
    return endpoint;
}

bool has_finished(void *request)
{
    ucs_status_t status = UCS_PTR_IS_PTR(request) ? ucp_request_check_status(request) : UCS_PTR_STATUS(request);
    if (status == UCS_INPROGRESS)
        return false;
    check(status, "a request");
    if (UCS_PTR_IS_PTR(request))
        ucp_request_free(request);
    return true;
}

static void on_sent(void *request, ucs_status_t status, void *argument)
{
    struct worker *worker = argument;
    worker->pending_sends--;
    worker->errors += status != UCS_OK;
    ucp_request_free(request);
}

void send_message(struct worker *worker, ucp_ep_h endpoint)
{
    static const char message[sizeof worker->inbox];
    ucp_request_param_t params = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA,
                                  .cb.send = on_sent,
                                  .user_data = worker};
    void *request = ucp_tag_send_nbx(endpoint, message, sizeof message, TAG, &params);
    worker->sent++;
    if (UCS_PTR_IS_ERR(request))
        worker->errors++;
    else if (request)
        worker->pending_sends++;
}

static void on_received(void *request, ucs_status_t status, const ucp_tag_recv_info_t *info, void *argument)
{
    struct worker *worker = argument;
    (void)info;
    worker->receive = NULL;
    worker->received += status == UCS_OK;
    ucp_request_free(request);
}

static void post_receive(struct worker *worker)
{
    ucp_request_param_t params = {
        .op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA | UCP_OP_ATTR_FLAG_NO_IMM_CMPL,
        .cb.recv = on_received,
        .user_data = worker};
    long before = worker->received;
    void *request = ucp_tag_recv_nbx(worker->handle, worker->inbox, sizeof worker->inbox, TAG, -1, &params);
    if (UCS_PTR_IS_ERR(request))
        check(UCS_PTR_STATUS(request), "ucp_tag_recv_nbx");
    if (worker->received == before)
        worker->receive = request;
}

void progress(struct worker *worker, int timeout_ms)
{
    /* A receive completes at once while there are messages that arrived before it. */
    while (!worker->receive)
        post_receive(worker);
    /* Enough calls that a spinning worker spends its time in UCX, and not in the caller's loop. */
    for (int calls = worker->event_fd < 0 ? 1000 : 1; calls > 0; calls--)
        if (ucp_worker_progress(worker->handle) > 0)
            return;
    if (worker->event_fd >= 0 && timeout_ms > 0 && ucp_worker_arm(worker->handle) == UCS_OK)
        poll(&(struct pollfd){worker->event_fd, POLLIN, 0}, 1, timeout_ms);
}
