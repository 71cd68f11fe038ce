/* The kernel's part: the uverbs write commands, with mlx5's driver data. Each gives 0 or an errno. */
#pragma once
#include "adapter.h"
#include <errno.h>
#include <rdma/ib_user_verbs.h>
#include <rdma/mlx5-abi.h>

/* A command, without what differs between its plain and its extended form. */
struct call {
    struct client *client;
    int event_fd;
    bool extended;
    char *body;       /* after the response's address */
    size_t body_size; /* up to the driver data; extended form only */
    uint64_t response;
    size_t response_size;
    size_t core_response_size; /* up to the driver data; extended form only */
};

/* `plain` is the structure of the plain form, which starts with the response's address. */
#define BODY(call, plain) ((struct plain *)((call)->body - sizeof(uint64_t)))
#define DRIVER_DATA(call, plain) \
    ((void *)((call)->extended ? (call)->body + (call)->body_size : (char *)(BODY(call, plain) + 1)))

/* verbs.c */
int respond(struct call *, const void *core, size_t core_size, const void *driver, size_t driver_size);
#define RESPOND(call, core) respond(call, &(core), sizeof(core), NULL, 0)
#define RESPOND_WITH_DRIVER_DATA(call, core, driver) respond(call, &(core), sizeof(core), &(driver), sizeof(driver))
void *own_object(struct call *, uint32_t number, enum kind);

/* verbs_device.c */
int get_context(struct call *);
int query_device(struct call *);
int query_port(struct call *);
int alloc_pd(struct call *);
int reg_mr(struct call *);

/* verbs_queues.c */
int create_cq(struct call *);
int create_srq(struct call *);
int create_qp(struct call *);
int modify_qp(struct call *);
int query_qp(struct call *);
