/* The server's one thread: it takes connections and commands, and runs every queue in turn. */
#include "adapter.h"
#include <err.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <time.h>

#define PUBLISH_EVERY 0.1
/* No doorbell wakes the server, so it looks often for a while after work, and seldom otherwise. */
#define BUSY_FOR 0.02
enum { BUSY_SLEEP_NS = 20 * 1000, IDLE_SLEEP_NS = 1000 * 1000 };

/* What a descriptor in the epoll set is. */
struct source {
    enum { NODE_LISTENER, CONTROL_LISTENER, DEVICE, CONTROL } kind;
    int fd;
    struct node *node;
    struct client *client;
};

struct client *clients;
double now;
static int poller;

static void watch(struct source source)
{
    struct source *kept = malloc(sizeof *kept);
    *kept = source;
    if (epoll_ctl(poller, EPOLL_CTL_ADD, source.fd, &(struct epoll_event){EPOLLIN, {.ptr = kept}}) != 0)
        err(1, "cannot watch a connection");
}

static void forget(struct source *source)
{
    close(source->fd);
    free(source);
}

static int listen_at(const char *path)
{
    struct sockaddr_un address = socket_address(path);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET, 0);
    if (bind(fd, (struct sockaddr *)&address, sizeof address) != 0 || chmod(path, 0666) != 0 || listen(fd, 128) != 0)
        err(1, "cannot listen at %s", path);
    return fd;
}

static void accept_client(struct source *listener)
{
    struct ucred peer;
    int fd = accept(listener->fd, NULL, NULL);
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) != 0)
        err(1, "cannot accept a client");
    struct client *client = malloc(sizeof *client);
    *client = (struct client){
        .next = clients, .node = listener->node, .socket = fd, .async_events = -1, .pid = peer.pid, .thread = peer.pid};
    clients = client;
    watch((struct source){DEVICE, fd, .client = client});
}

static void remove_client(struct client *client)
{
    struct client **link = &clients;
    while (*link != client)
        link = &(*link)->next;
    *link = client->next;
    while (client->objects)
        destroy_object(client->objects);
    close(client->async_events);
    free(client);
}

static void answer_device(struct source *source)
{
    struct request request = {0};
    if (recv(source->fd, &request, sizeof request, 0) > 0) {
        int error = serve_verb(source->client, &request);
        send(source->fd, &error, sizeof error, 0);
    } else {
        remove_client(source->client);
        forget(source);
    }
}

static void answer_control(struct source *source)
{
    char line[512] = "";
    if (recv(source->fd, line, sizeof line - 1, 0) > 0)
        serve_control(source->fd, line);
    forget(source);
}

static void handle(struct source *source)
{
    switch (source->kind) {
    case NODE_LISTENER: accept_client(source); break;
    case CONTROL_LISTENER: watch((struct source){.kind = CONTROL, .fd = accept(source->fd, NULL, NULL)}); break;
    case DEVICE: answer_device(source); break;
    case CONTROL: answer_control(source); break;
    }
}

static void publish_all_counters(void)
{
    for (int i = 0; i < node_count; i++)
        publish_counters(&nodes[i]);
}

static _Noreturn void run(void)
{
    double worked_at = 0, published_at = 0;
    for (;;) {
        struct timespec time;
        clock_gettime(CLOCK_MONOTONIC, &time);
        now = time.tv_sec + time.tv_nsec / 1e9;

        bool worked = false;
        for (struct client *client = clients; client; client = client->next)
            worked |= run_client(client);
        if (now - published_at > PUBLISH_EVERY) {
            publish_all_counters();
            published_at = now;
        }

        struct timespec sleep = {0};
        if (worked)
            worked_at = now;
        else
            sleep.tv_nsec = now - worked_at < BUSY_FOR ? BUSY_SLEEP_NS : IDLE_SLEEP_NS;
        struct epoll_event ready[16];
        int count = epoll_pwait2(poller, ready, sizeof ready / sizeof *ready, &sleep, NULL);
        for (int i = 0; i < count; i++)
            handle(ready[i].data.ptr);
    }
}

/* The calling process exits once the sockets listen, and a child goes on. */
int serve(int wanted)
{
    poller = epoll_create1(0);
    watch((struct source){.kind = CONTROL_LISTENER, .fd = listen_at(CONTROL_SOCKET)});
    for (int i = 0; i < wanted; i++) {
        char path[64];
        add_node();
        snprintf(path, sizeof path, STATE_DIR "/node%d/socket", nodes[i].lid);
        watch((struct source){NODE_LISTENER, listen_at(path), .node = &nodes[i]});
    }
    publish_all_counters();
    if (daemon(0, 1) != 0)
        err(1, "cannot start");
    signal(SIGPIPE, SIG_IGN);
    /* The default slack, 50 us, is longer than the busy sleep. */
    prctl(PR_SET_TIMERSLACK, 1000);
    run();
}
