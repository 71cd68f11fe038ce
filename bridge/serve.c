/* The bridge's thread: listens, checks who is asking, and answers one request at a time. */
#include "bridge.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum { MAX_CLIENTS = 16, MAX_REQUEST = 1024, SEND_WAIT_MS = 1000, MOUNT_WAIT_MS = 1000, OVERFLOW_UID = 65534 };
/* How often it looks whether it is the last thread, once the main one has ended. */
enum { ALONE_CHECK_MS = 100 };

static struct sockaddr_un address = {.sun_family = AF_UNIX};
static _Atomic socklen_t address_size;
static atomic_bool main_has_ended;
/* The listener, then the clients. */
static struct pollfd sockets[1 + MAX_CLIENTS];
static int socket_count;

static bool links_to(int dir, const char *link, const char *target)
{
    char found[64] = "";
    return readlinkat(dir, link, found, sizeof found - 1) > 0 && strcmp(found, target) == 0;
}

/* A program may close descriptors that it did not open, and then reuse their numbers. */
static bool still_ours(int fd)
{
    struct sockaddr_un bound;
    socklen_t size = sizeof bound;
    return getsockname(fd, (struct sockaddr *)&bound, &size) == 0 && size == address_size &&
           memcmp(&bound, &address, size) == 0;
}

static void keep(int fd)
{
    sockets[socket_count] = (struct pollfd){.fd = fd, .events = POLLIN};
    socket_count++;
}

static void drop(int index)
{
    if (still_ours(sockets[index].fd))
        close(sockets[index].fd);
    sockets[index] = sockets[socket_count - 1];
    socket_count--;
}

static void forget_sockets(void)
{
    while (socket_count)
        drop(socket_count - 1);
    address_size = 0;
}

void forget_parents_bridge(void)
{
    forget_sockets();
    main_has_ended = false;
}

/* A process whose main thread calls pthread_exit ends with its last thread, which must not be this one. */
void outlive_no_thread(void *unused)
{
    (void)unused;
    main_has_ended = true;
    int knock = address_size ? socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0) : -1;
    if (knock >= 0) {
        connect(knock, (struct sockaddr *)&address, address_size);
        close(knock);
    }
}

/* The main thread stays listed after its end. */
static bool is_last_thread(void)
{
    DIR *threads = opendir("/proc/self/task");
    if (!threads)
        return true;
    int count = 0;
    for (struct dirent *thread; (thread = readdir(threads));)
        count += thread->d_name[0] != '.';
    closedir(threads);
    return count <= 2;
}

/* Where the program runs with a standard stream closed, its output must not end up in a socket. */
static int above_standard_streams(int fd)
{
    if (fd < 0 || fd > STDERR_FILENO)
        return fd;
    int moved = fcntl(fd, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
    close(fd);
    return moved;
}

static bool holds_fuse(void)
{
    DIR *fds = opendir("/proc/self/fd");
    if (!fds)
        return false;
    bool found = false;
    for (struct dirent *fd; !found && (fd = readdir(fds));)
        found = links_to(dirfd(fds), fd->d_name, "/dev/fuse");
    closedir(fds);
    return found;
}

/* Having the FUSE module is not enough: it does nothing unless the user's ucx_vfs is running. */
static bool publishes_by_itself(void)
{
    for (int waited = 0; waited < MOUNT_WAIT_MS && fuse_module_mapped(); waited += 100) {
        poll(NULL, 0, 100);
        if (holds_fuse())
            return true;
    }
    return false;
}

static bool start_listening(void)
{
    char space[32] = "";
    if (readlink("/proc/self/ns/pid", space, sizeof space - 1) < 0)
        return false;
    int length = snprintf(address.sun_path + 1, sizeof address.sun_path - 1, "qpwatch.1/%s/%d", space, getpid());
    address_size = offsetof(struct sockaddr_un, sun_path) + 1 + length;
    int fd = above_standard_streams(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
    if (fd < 0)
        return false;
    if (bind(fd, (struct sockaddr *)&address, address_size) != 0 || listen(fd, MAX_CLIENTS) != 0) {
        close(fd);
        return false;
    }
    keep(fd);
    return true;
}

static bool is_owner(int fd)
{
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 || peer.uid != geteuid())
        return false;
    /* In any user namespace but the first, every stranger shows as this uid. */
    return peer.uid != OVERFLOW_UID || links_to(AT_FDCWD, "/proc/self/ns/user", "user:[4026531837]");
}

static void admit(void)
{
    int fd = above_standard_streams(accept4(sockets[0].fd, NULL, NULL, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (fd >= 0 && socket_count <= MAX_CLIENTS && is_owner(fd)) {
        keep(fd);
        return;
    }
    if (fd >= 0)
        close(fd);
    /* Neither a stranger who keeps knocking nor a full descriptor table may cost the job a core. */
    poll(NULL, 0, 10);
}

static bool send_all(int fd, const void *bytes, size_t length)
{
    while (length) {
        ssize_t sent = still_ours(fd) ? send(fd, bytes, length, MSG_NOSIGNAL) : 0;
        if (sent > 0) {
            bytes = (const char *)bytes + sent;
            length -= sent;
        } else if (sent == 0 || errno != EAGAIN || poll(&(struct pollfd){fd, POLLOUT, 0}, 1, SEND_WAIT_MS) == 0) {
            return false;
        }
    }
    return true;
}

static bool answer_one(int fd)
{
    static struct answer answer;
    char request[MAX_REQUEST];
    ssize_t length = still_ours(fd) ? recv(fd, request, sizeof request, 0) : 0;
    if (length < 3 || request[length - 1] != '\0' || request[1] != '/')
        return false;
    if (request[0] != LIST && request[0] != READ && request[0] != LINK)
        return false;
    ask_tree(request[0], request + 1, &answer);
    /* One write for a short answer, so that the reader wakes once. */
    struct {
        struct head head;
        char start[120];
    } first = {.head = answer.head};
    size_t early = answer.head.length < sizeof first.start ? answer.head.length : sizeof first.start;
    if (early)
        memcpy(first.start, answer.bytes, early);
    return send_all(fd, &first, sizeof first.head + early) &&
           send_all(fd, answer.bytes + early, answer.head.length - early);
}

void *serve(void *unused)
{
    if (publishes_by_itself() || !start_listening())
        return unused;
    /* The name tells qpwatch, without waking the process, that the socket is there. */
    prctl(PR_SET_NAME, "qpwatch-bridge");
    while (poll(sockets, socket_count, main_has_ended ? ALONE_CHECK_MS : -1) >= 0 || errno == EINTR) {
        if (main_has_ended && is_last_thread())
            break;
        for (int i = socket_count - 1; i > 0; i--)
            if (sockets[i].revents && !answer_one(sockets[i].fd))
                drop(i);
        if (!sockets[0].revents)
            continue;
        if (!still_ours(sockets[0].fd))
            break;
        admit();
    }
    forget_sockets();
    return unused;
}
