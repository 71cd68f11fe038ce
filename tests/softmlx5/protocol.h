/* What the shim, the control command and the server say to each other. */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

/* Holds the control socket, and a directory for each node. `with-adapter` makes it. */
#define STATE_DIR "/dev/softmlx5"
#define CONTROL_SOCKET STATE_DIR "/control"
/* On each node, a link to that node's socket. The server knows a process's node by it. */
#define NODE_SOCKET "/dev/softmlx5-node"

/* A uverbs command. The answer is an errno, as an int. */
struct request {
    int event_fd; /* the caller's new event pipe, for the commands that return one */
    _Alignas(8) char bytes[1024];
};

/* A control command is a line of text. The answer is one message for each line of output, and a
 * line that starts with this is a refusal. */
#define REFUSAL "softmlx5: "

static inline struct sockaddr_un socket_address(const char *path)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s", path);
    return address;
}

static inline int connect_to(const char *path)
{
    struct sockaddr_un address = socket_address(path);
    int fd = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (fd >= 0 && connect(fd, (struct sockaddr *)&address, sizeof address) != 0) {
        close(fd);
        return -1;
    }
    return fd;
}
