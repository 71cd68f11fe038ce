/* What the test programs need of UCP. Each function ends the process if UCX refuses. */
#pragma once
#include <stdbool.h>
#include <ucp/api/ucp.h>

struct worker {
    ucp_worker_h handle;
    int event_fd; /* -1 if it was made to spin */
    long sent, pending_sends, received, errors;
    void *receive; /* the request of the one that is posted, or NULL */
    char inbox[8];
};

void check(ucs_status_t status, const char *what);
double seconds_now(void);

/* A context whose workers can sleep until there is an event, unless they are to spin as MPI's do. */
ucp_context_h open_context(bool spin);
void open_worker(struct worker *, ucp_context_h, bool spin);
void close_worker(struct worker *);

/* With `handle_errors`, the process outlives a failed endpoint, and UCX sends keepalives on it. */
ucp_ep_h open_endpoint(struct worker *, const ucp_address_t *, bool handle_errors);

/* Whether the operation that gave this has ended. If so, the request is freed. */
bool has_finished(void *request);

/* Posts a message of 8 bytes. */
void send_message(struct worker *, ucp_ep_h);

/* Takes whatever has arrived. If nothing has, it sleeps for an event, `timeout_ms` at most. */
void progress(struct worker *, int timeout_ms);
