/* verbs MODE [QPS [HEAP_MIB]]: a plain verbs program, whose QPs each write to themselves. It prints "ready PID" once
 * it has posted its first sends. `modes` below says what it does then.
 *
 * With a heap, it also opens the device a second time and makes no QP there, and forks a child that only sleeps. */
#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

enum { DEPTH = 16, TEARDOWNS = 20000 };
#define MUST(condition) ((condition) ? (void)0 : (perror(#condition), exit(1)))

static struct ibv_context *context;
static struct ibv_pd *domain;
static struct ibv_cq *completions;
static struct ibv_mr *region;
static struct sender {
    struct ibv_qp *qp;
    int pending;
    bool has_failed;
} *senders;
static int count = 1;

static struct ibv_context *open_device(void)
{
    struct ibv_device **devices = ibv_get_device_list(NULL);
    MUST(devices && devices[0]);
    struct ibv_context *opened = ibv_open_device(devices[0]);
    MUST(opened);
    return opened;
}

static struct ibv_qp *connected_qp(void)
{
    struct ibv_qp_init_attr wanted = {.send_cq = completions, .recv_cq = completions, .qp_type = IBV_QPT_RC};
    wanted.cap = (struct ibv_qp_cap){.max_send_wr = DEPTH, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1};
    struct ibv_qp *qp = ibv_create_qp(domain, &wanted);
    struct ibv_port_attr port;
    MUST(qp && ibv_query_port(context, 1, &port) == 0);
    struct ibv_qp_attr to = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = IBV_ACCESS_REMOTE_WRITE};
    MUST(ibv_modify_qp(qp, &to, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS) == 0);
    to = (struct ibv_qp_attr){.qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_1024, .dest_qp_num = qp->qp_num};
    to.ah_attr = (struct ibv_ah_attr){.dlid = port.lid, .port_num = 1};
    int path = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN;
    MUST(ibv_modify_qp(qp, &to, IBV_QP_STATE | path | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER) == 0);
    to = (struct ibv_qp_attr){.qp_state = IBV_QPS_RTS, .timeout = 20, .retry_cnt = 7, .rnr_retry = 7};
    int retries = IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY;
    MUST(ibv_modify_qp(qp, &to, IBV_QP_STATE | retries | IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC) == 0);
    return qp;
}

static void set_up(void)
{
    static char buffer[4096];
    context = open_device();
    MUST(domain = ibv_alloc_pd(context));
    MUST(completions = ibv_create_cq(context, DEPTH * (count + 1), NULL, NULL, 0));
    MUST(region = ibv_reg_mr(domain, buffer, sizeof buffer, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
    senders = calloc(count + 1, sizeof *senders);
    for (int i = 0; i < count; i++)
        senders[i].qp = connected_qp();
}

static void post(int at, int flags)
{
    struct ibv_sge data = {(uintptr_t)region->addr, 64, region->lkey};
    struct ibv_send_wr request = {.wr_id = at, .sg_list = &data, .num_sge = 1, .opcode = IBV_WR_RDMA_WRITE}, *refused;
    request.send_flags = flags;
    request.wr.rdma.remote_addr = data.addr + 64;
    request.wr.rdma.rkey = region->rkey;
    MUST(ibv_post_send(senders[at].qp, &request, &refused) == 0);
    senders[at].pending += flags == IBV_SEND_SIGNALED;
}

static void poll_all(void)
{
    for (struct ibv_wc done; ibv_poll_cq(completions, 1, &done) == 1;) {
        senders[done.wr_id].pending--;
        senders[done.wr_id].has_failed |= done.status != IBV_WC_SUCCESS;
    }
}

static void fill(int depth)
{
    for (int i = 0; i < count; i++)
        while (senders[i].pending < depth && !senders[i].has_failed)
            post(i, IBV_SEND_SIGNALED);
}

static void say_ready(void)
{
    printf("ready %d\n", getpid());
    fflush(stdout);
}

/* It polls every 10 ms or so, and fills each queue to `depth` after so many polls. A QP that fails is left alone. */
static void exchange(int depth, int polls)
{
    fill(depth);
    say_ready();
    for (;; fill(depth))
        for (int i = 0; i < polls; i++) {
            usleep(polls > 1 ? 10000 : 100);
            poll_all();
        }
}

static void idle(void) { exchange(1, 1 << 30); }
static void stream(void) { exchange(DEPTH, 1); }
static void trickle(void) { exchange(1, 50); }
static void slow(void) { exchange(1, 300); }

static void unsignalled(void)
{
    for (int i = 0; i < DEPTH / 2; i++)
        post(0, 0);
    say_ready();
}

static void unpolled(void)
{
    fill(1);
    say_ready();
}

static void closed(void)
{
    prctl(PR_SET_DUMPABLE, 0);
    idle();
}

/* Each QP is destroyed with a send pending. A copy of every hundredth stays in the heap. */
static void teardowns(void)
{
    fill(1);
    say_ready();
    for (int i = 0; i < TEARDOWNS; i++) {
        senders[count].qp = connected_qp();
        post(count, IBV_SEND_SIGNALED);
        if (i % 100 == 0) {
            void *volatile copy = malloc(1024);
            memcpy(copy, (char *)senders[count].qp - 8, 1024);
            usleep(20000);
        }
        MUST(ibv_destroy_qp(senders[count].qp) == 0);
        poll_all();
    }
    say_ready();
}

/* The child has a copy of a QP with a pending send, and opens the device for a QP of its own. */
static void forked(void)
{
    fill(1);
    if (fork() == 0) {
        set_up();
        say_ready();
    }
}

static const struct {
    const char *name;
    void (*run)(void);
} modes[] = {
    {"idle", idle},         {"stream", stream}, {"trickle", trickle},     {"slow", slow},     {"unsignalled", unsignalled},
    {"unpolled", unpolled}, {"closed", closed}, {"teardowns", teardowns}, {"forked", forked},
};

static void make_heap(size_t bytes)
{
    uint64_t *volatile heap = malloc(bytes);
    MUST(heap);
    for (size_t i = 0; i < bytes / sizeof *heap; i++)
        heap[i] = i * 0x9e3779b97f4a7c15;
    if (fork() == 0)
        pause();
    open_device();
}

int main(int words, char **word)
{
    count = words > 2 ? atoi(word[2]) : 1;
    if (words > 3)
        make_heap((size_t)atoi(word[3]) << 20);
    set_up();
    for (size_t i = 0; words > 1 && i < sizeof modes / sizeof *modes; i++)
        if (strcmp(word[1], modes[i].name) == 0) {
            modes[i].run();
            pause();
        }
    fputs("usage: verbs MODE [QPS [HEAP_MIB]]\n", stderr);
    return 2;
}
