/* The server's objects. An address of type uint64_t is in the memory of the owning client. */
#pragma once
#include "protocol.h"
#include <endian.h>
#include <infiniband/mlx5dv.h>
#include <stdbool.h>
#include <sys/param.h>

enum {
    MAX_NODES = 64,
    MAX_OBJECTS = 1 << 20, /* on each node */
    MAX_QUEUE = 1 << 15,
    MAX_MESSAGE = 1 << 30,
    MAX_WQE = 1024,
    MAX_RECEIVE_WQE = 512,
    MTU = 4096,
    BLOCK = MLX5_SEND_WQE_BB, /* a send queue counts in these */
    SEGMENT = 16,             /* a work request is made of these */
    GRH = 40,                 /* the room that a UD receive leaves before the message */
    LOW_24_BITS = 0xffffff,
};

/* What became of a work request. Any other outcome is the syndrome of an error completion. */
enum { DONE = 0, LATER = -1 };
#define SYNDROME(name) MLX5_CQE_SYNDROME_##name##_ERR

/* DROP loses packets both ways, so senders retry. HOLD freezes send queues, with no timer. */
enum fault { HEALTHY, DROP, HOLD };

struct counters {
    uint64_t sent_packets, sent_words, received_packets, received_words;
    uint64_t ack_timeouts, retries_exceeded, rnr_naks, out_of_buffer;
};

/* One adapter with one port. Node N has the LID N. */
struct node {
    uint16_t lid;
    enum fault fault;
    struct counters counters;
    int port_directory;
    struct object **objects; /* by number */
    uint32_t last_number;
};

/* One open device. */
struct client {
    struct client *next;
    struct node *node;
    struct object *objects;
    int socket, async_events;
    pid_t pid;    /* as the server sees it */
    pid_t thread; /* through which its memory is reached */
    bool has_exited; /* its memory goes before its socket closes */
    enum fault fault;
};

/* The number is the handle, and also the QP, CQ or SRQ number. Each node counts by itself. */
struct object {
    enum kind { PD, MR, CQ, SRQ, QP } kind;
    uint32_t number;
    uint32_t events; /* raised so far; the library waits until as many are acknowledged */
    uint64_t user_handle, doorbell_address;
    __be32 doorbell[2]; /* the doorbell record, as last read */
    struct client *client;
    struct object *next;
};

/* A memory region's key is its number, shifted by this. */
enum { KEY_SHIFT = 8 };

struct mr {
    struct object object;
    uint64_t start, length, iova;
    uint32_t access;
};

struct cq {
    struct object object;
    uint64_t buffer;
    uint32_t entries, stride, produced;
    uint32_t last_solicited; /* `produced` after the last entry that asked for an event */
    int channel;
};

/* An SRQ, or the receive queue of a QP. */
struct rq {
    uint64_t buffer;
    uint32_t entries, stride;
    uint16_t consumed;
    uint16_t head; /* an SRQ is a linked list */
};

struct srq {
    struct object object;
    struct rq rq;
};

struct qp {
    struct object object;
    enum transport { RC, UD, DCI, DCT } transport;
    enum ibv_qp_state state;
    uint32_t send_cq, recv_cq, srq, user_index, qkey;
    uint16_t peer_lid;
    uint32_t peer_qp;
    uint64_t dc_key;
    struct rq rq;

    uint64_t sq;
    uint32_t sq_blocks;
    uint16_t executed;       /* in blocks, as the doorbell counts */
    uint16_t last_completed; /* the index in the last completion */
    uint64_t requests, completions;

    uint8_t timeout, retry_limit, rnr_limit;
    enum wait { NOT_WAITING, NO_ACK, NO_RECEIVE } wait;
    unsigned retries;
    double retry_at;

    enum fault fault;
    bool fail_next; /* the next request fails as if its retries had run out */
};

/* A copy of a work request. `at` moves over its segments as they are used. */
struct wqe {
    union {
        struct mlx5_wqe_ctrl_seg control;
        char bytes[MAX_WQE];
    };
    char *at, *end;
    unsigned blocks;
    uint8_t opcode;
    uint32_t length;
};

/* server.c */
extern struct client *clients;
extern double now;
int serve(int node_count);

/* node.c */
extern struct node nodes[MAX_NODES];
extern int node_count;
void add_node(void);
struct node *node_with_lid(uint16_t lid);
void publish_counters(const struct node *);

/* objects.c */
void *create_object(struct client *, enum kind, size_t size);
void *find_object(const struct node *, uint32_t number, enum kind);
void destroy_object(struct object *);
static inline struct node *node_of(const struct qp *qp) { return qp->object.client->node; }

/* verbs.c */
int serve_verb(struct client *, struct request *);

/* control.c */
void serve_control(int socket, char *line);
enum fault fault_of(const struct qp *);

/* memory.c */
bool read_client(struct client *, uint64_t from, void *to, size_t size);
bool write_client(struct client *, uint64_t to, const void *from, size_t size);
size_t read_client_ranges(struct client *, const struct iovec *here, const struct iovec *there, int count);
bool access_region(struct qp *, __be32 key, __be64 address, void *bytes, size_t size, uint32_t access);
int64_t gather(struct qp *, const struct wqe *, char *to);
int scatter(struct qp *, const void *segments, const void *end, char *from, size_t size);

/* completions.c */
void complete(struct qp *, uint32_t cq, struct mlx5_cqe64, int opcode, int syndrome, bool solicited);
void disarm(struct cq *);
void notify_if_armed(struct cq *);
void enter_error_state(struct qp *);
int open_event_pipe(struct client *, int fd);
uint32_t withdraw_events(struct object *);

/* receive.c */
struct rq *posted_receive(struct qp *);
int deliver(struct qp *from, struct qp *to, struct rq *, const struct wqe *, char *payload);
void flush_receives(struct qp *);

/* transport.c */
int execute(struct qp *, struct wqe *);

/* send_queue.c */
bool run_client(struct client *);
unsigned queued_blocks(const struct qp *);
unsigned queued_signalled(struct qp *);
