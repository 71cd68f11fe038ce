/* The control commands: they set faults, and tell the truth about each QP. */
#include "adapter.h"
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#define USAGE REFUSAL "usage: softmlx5 list|drop|hold|fail|restore all|[node N] [pid PID] [qp NUMBER]\n"

enum verb { LIST, SET_DROP, SET_HOLD, FAIL, RESTORE, VERBS };

/* A selector that was not given is 0. */
struct command {
    enum verb verb;
    long node, pid, qp;
};

enum fault fault_of(const struct qp *qp)
{
    if (qp->fault != HEALTHY)
        return qp->fault;
    if (qp->object.client->fault != HEALTHY)
        return qp->object.client->fault;
    return node_of(qp)->fault;
}

static bool parse(char *line, struct command *command)
{
    static const char *const verbs[VERBS] = {"list", "drop", "hold", "fail", "restore"};
    char *word = strtok(line, " ");
    while (word && command->verb < VERBS && strcmp(word, verbs[command->verb]) != 0)
        command->verb++;
    if (!word || command->verb == VERBS)
        return false;

    word = strtok(NULL, " ");
    if (!word)
        return command->verb == LIST;
    if (strcmp(word, "all") == 0)
        return strtok(NULL, " ") == NULL;
    for (; word; word = strtok(NULL, " ")) {
        long *selector = strcmp(word, "node") == 0  ? &command->node
                         : strcmp(word, "pid") == 0 ? &command->pid
                         : strcmp(word, "qp") == 0  ? &command->qp
                                                    : NULL;
        char *number = strtok(NULL, " "), *end;
        if (!selector || !number)
            return false;
        *selector = strtol(number, &end, 0);
        if (*end != '\0' || *selector <= 0)
            return false;
    }
    return true;
}

static void describe(int socket, struct qp *qp)
{
    static const char *const transports[] = {"rc", "ud", "dci", "dct"};
    static const char *const states[] = {"reset", "init", "rtr", "rts", "sqd", "sqe", "error"};
    static const char *const waits[] = {"none", "no-ack", "no-receive"};
    static const char *const faults[] = {"none", "drop", "hold"};
    dprintf(socket,
            "{\"node\":%d,\"pid\":%d,\"qp\":\"%#x\",\"transport\":\"%s\",\"state\":\"%s\",\"peer_node\":%d,"
            "\"peer_qp\":\"%#x\",\"requests\":%" PRIu64 ",\"completions\":%" PRIu64 ",\"last_completed\":%u,"
            "\"queued\":%u,\"signalled\":%u,\"wait\":\"%s\",\"fault\":\"%s\"}\n",
            node_of(qp)->lid, qp->object.client->pid, qp->object.number, transports[qp->transport], states[qp->state],
            qp->peer_lid, qp->peer_qp, qp->requests, qp->completions, qp->last_completed, queued_blocks(qp),
            queued_signalled(qp), waits[qp->wait], faults[fault_of(qp)]);
}

/* The fault goes on what the command names, and replaces those on anything within it. */
static void set_fault(const struct command *command, enum fault *fault, bool is_named)
{
    if (command->verb == LIST || command->verb == FAIL)
        return;
    if (!is_named || command->verb == RESTORE)
        *fault = HEALTHY;
    else
        *fault = command->verb == SET_DROP ? DROP : HOLD;
}

/* Gives the number of QPs that the command met. */
static int apply_to_qps(int socket, const struct command *command, struct client *client)
{
    int met = 0;
    for (struct object *object = client->objects; object; object = object->next) {
        if (object->kind != QP || (command->qp && object->number != command->qp))
            continue;
        struct qp *qp = (struct qp *)object;
        set_fault(command, &qp->fault, command->qp);
        if (command->verb == FAIL || command->verb == RESTORE)
            qp->fail_next = command->verb == FAIL && qp->transport != UD;
        describe(socket, qp);
        met++;
    }
    return met;
}

/* Answers with the QPs that the command met, as they then are. */
void serve_control(int socket, char *line)
{
    struct command command = {0};
    if (!parse(line, &command)) {
        dprintf(socket, USAGE);
        return;
    }
    if (command.node > node_count) {
        dprintf(socket, REFUSAL "there is no node %ld\n", command.node);
        return;
    }
    if (command.qp && !command.node && !command.pid && node_count > 1) {
        dprintf(socket, REFUSAL "QP numbers repeat on each node: name a node or a pid too\n");
        return;
    }

    for (int i = 0; i < node_count && !command.pid && !command.qp; i++)
        if (!command.node || nodes[i].lid == command.node)
            set_fault(&command, &nodes[i].fault, true);

    int clients_met = 0, qps_met = 0;
    for (struct client *client = clients; client; client = client->next) {
        if ((command.node && client->node->lid != command.node) || (command.pid && client->pid != command.pid))
            continue;
        if (!command.qp)
            set_fault(&command, &client->fault, command.pid);
        clients_met++;
        qps_met += apply_to_qps(socket, &command, client);
    }
    if (command.pid && clients_met == 0)
        dprintf(socket, REFUSAL "pid %ld has no device open\n", command.pid);
    else if (command.qp && qps_met == 0)
        dprintf(socket, REFUSAL "there is no QP %#lx\n", command.qp);
}
