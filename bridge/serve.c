/* The bridge's thread: admits clients, and answers one request at a time. */
#include "bridge.h"

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>

enum { MAX_REQUEST = 1024, SEND_WAIT_MS = 1000, REFUSAL_PAUSE_MS = 10 };
/* How often it looks whether it is the last thread, once the main one has ended. */
enum { ALONE_CHECK_MS = 100 };

static atomic_bool main_has_ended, asked_to_stop, stopped;
static struct descriptor clients[MAX_CLIENTS];
static int client_count;
static struct answer answer;

static void drop_client(int index)
{
    close_if_ours(&clients[index]);
    clients[index] = clients[client_count - 1];
    client_count--;
}

static void close_sockets(void)
{
    while (client_count)
        drop_client(client_count - 1);
    close_listeners();
}

void prepare_to_serve(void)
{
    asked_to_stop = false;
    stopped = false;
}

void ask_to_stop(void)
{
    asked_to_stop = true;
    wake_listener();
}

bool is_asked_to_stop(void)
{
    return asked_to_stop;
}

bool has_stopped(void)
{
    return stopped;
}

/* A process whose main thread calls pthread_exit ends with its last thread, which must not be this one. */
void note_main_thread_ended(void *unused)
{
    (void)unused;
    main_has_ended = true;
    wake_listener();
}

void reset_server_in_child(void)
{
    close_sockets();
    main_has_ended = false;
}

static bool should_stop(void)
{
    /* The main thread is still counted after its end. */
    return asked_to_stop || (main_has_ended && thread_count() <= 2);
}

static void admit(const struct descriptor *listener)
{
    struct descriptor client = accept_owner(listener);
    if (client.number >= 0 && client_count < MAX_CLIENTS) {
        clients[client_count] = client;
        client_count++;
        return;
    }
    close_if_ours(&client);
    /* Neither a stranger who keeps connecting nor a full descriptor table may cost the job a core. */
    poll(NULL, 0, REFUSAL_PAUSE_MS);
}

static bool send_all(const struct descriptor *client, const void *bytes, size_t length)
{
    while (length) {
        ssize_t sent = is_ours(client) ? send(client->number, bytes, length, MSG_NOSIGNAL) : 0;
        if (sent > 0) {
            bytes = (const char *)bytes + sent;
            length -= sent;
            continue;
        }
        bool is_full = sent < 0 && errno == EAGAIN;
        if (!is_full || poll(&(struct pollfd){client->number, POLLOUT, 0}, 1, SEND_WAIT_MS) == 0)
            return false;
    }
    return true;
}

static bool answer_one(const struct descriptor *client)
{
    char request[MAX_REQUEST];
    ssize_t length = is_ours(client) ? recv(client->number, request, sizeof request, 0) : 0;
    if (length < 3 || request[length - 1] != '\0' || request[1] != '/')
        return false;
    char operation = request[0];
    if (operation != LIST && operation != READ && operation != LINK && operation != MARK_DIRTY)
        return false;
    ask_tree(operation, request + 1, &answer);
    /* One write for a short answer, so that the reader wakes once. */
    struct {
        struct head head;
        char start[120];
    } first = {.head = answer.head};
    size_t early = answer.head.length < sizeof first.start ? answer.head.length : sizeof first.start;
    if (early)
        memcpy(first.start, answer.bytes, early);
    return send_all(client, &first, sizeof first.head + early) &&
           send_all(client, answer.bytes + early, answer.head.length - early);
}

/* Waits for something to do, and does it. Says whether to go on. */
static bool take_turn(void)
{
    struct pollfd polled[LISTENERS + MAX_CLIENTS];
    for (int i = 0; i < LISTENERS; i++)
        polled[i] = (struct pollfd){.fd = listeners[i].number, .events = POLLIN};
    for (int i = 0; i < client_count; i++)
        polled[LISTENERS + i] = (struct pollfd){.fd = clients[i].number, .events = POLLIN};
    if (poll(polled, LISTENERS + client_count, main_has_ended ? ALONE_CHECK_MS : -1) < 0)
        return errno == EINTR;
    if (should_stop())
        return false;
    for (int i = client_count - 1; i >= 0; i--)
        if (polled[LISTENERS + i].revents && !answer_one(&clients[i]))
            drop_client(i);
    for (int i = 0; i < LISTENERS; i++) {
        if (!polled[i].revents)
            continue;
        if (!is_ours(&listeners[i]))
            return false;
        admit(&listeners[i]);
    }
    return true;
}

void *serve(void *unused)
{
    exempt_thread(pthread_self());
    /* Now, before there is an endpoint: a change that began before its hook was in place would go unseen. */
    prepare_tree();
    /* The name tells qpwatch, without waking the process, that the socket is there. */
    prctl(PR_SET_NAME, "qpwatch-bridge");
    while (!asked_to_stop && take_turn()) {
    }
    close_sockets();
    free(answer.bytes);
    answer = (struct answer){0};
    exempt_thread(0);
    stopped = true;
    return unused;
}
