/* `softmlx5 serve NODES` is the adapters of all nodes. Any other arguments are a command for it. */
#include "adapter.h"
#include <err.h>
#include <stdlib.h>
#include <string.h>

static int send_command(char **words)
{
    char line[512] = "";
    for (; *words; words++) {
        size_t used = strlen(line);
        snprintf(line + used, sizeof line - used, "%s ", *words);
    }
    int fd = connect_to(CONTROL_SOCKET);
    if (fd < 0 || send(fd, line, strlen(line) + 1, 0) < 0)
        err(1, "no adapter here; run this below with-adapter");

    bool refused = false;
    for (ssize_t size; (size = recv(fd, line, sizeof line, 0)) > 0;) {
        refused = strncmp(line, REFUSAL, strlen(REFUSAL)) == 0;
        fwrite(line, 1, size, refused ? stderr : stdout);
    }
    return refused;
}

int main(int count, char **words)
{
    if (count != 3 || strcmp(words[1], "serve") != 0)
        return send_command(words + 1);
    int wanted = atoi(words[2]);
    if (wanted < 1 || wanted > MAX_NODES)
        errx(2, "there can be 1 to %d nodes", MAX_NODES);
    return serve(wanted);
}
