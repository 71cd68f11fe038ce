/* The nodes, and their ports' counters in sysfs. */
#include "adapter.h"
#include <err.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdlib.h>

struct node nodes[MAX_NODES];
int node_count;

void add_node(void)
{
    struct node *node = &nodes[node_count++];
    char port[128];
    snprintf(port, sizeof port, STATE_DIR "/node%d/class/infiniband/mlx5_0/ports/1", node_count);
    node->lid = node_count;
    node->objects = calloc(MAX_OBJECTS, sizeof *node->objects);
    node->port_directory = open(port, O_PATH | O_DIRECTORY);
    if (node->port_directory < 0)
        err(1, "%s", port);
}

struct node *node_with_lid(uint16_t lid) { return lid >= 1 && lid <= node_count ? &nodes[lid - 1] : NULL; }

static void publish(const struct node *node, const char *file, uint64_t value)
{
    /* Not truncated: a value never gets shorter, and a reader must not find the file empty. */
    int fd = openat(node->port_directory, file, O_WRONLY | O_CREAT, 0444);
    dprintf(fd, "%" PRIu64 "\n", value);
    close(fd);
}

void publish_counters(const struct node *node)
{
    const struct counters *counters = &node->counters;
    publish(node, "counters/port_xmit_packets", counters->sent_packets);
    publish(node, "counters/port_xmit_data", counters->sent_words);
    publish(node, "counters/port_rcv_packets", counters->received_packets);
    publish(node, "counters/port_rcv_data", counters->received_words);
    publish(node, "hw_counters/local_ack_timeout_err", counters->ack_timeouts);
    publish(node, "hw_counters/req_transport_retries_exceeded", counters->retries_exceeded);
    publish(node, "hw_counters/rnr_nak_retry_err", counters->rnr_naks);
    publish(node, "hw_counters/out_of_buffer", counters->out_of_buffer);
}
