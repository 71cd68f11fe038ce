/* The bridge's descriptors: two listening sockets, and its clients. All are kept at high numbers. */
#include "bridge.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

/* Numbers start RESERVED below the limit on open files, or below HIGHEST_LIMIT: a higher one would make the
 * kernel's table large. Under a limit below LOWEST_LIMIT the program needs them all itself. */
enum { RESERVED = 32, LOWEST_LIMIT = 128, HIGHEST_LIMIT = 2048 };
enum { OVERFLOW_UID = 65534 };
enum { ABSTRACT, UNLINKED };
enum { SOCKET_FLAGS = SOCK_CLOEXEC | SOCK_NONBLOCK };

#define NONE {.number = -1}
struct descriptor listeners[LISTENERS] = {NONE, NONE};
/* Keeps the unlinked socket's file, to which a reader connects as /proc/PID/fd/N. */
static struct descriptor socket_file = NONE;
static struct sockaddr_un abstract_address;
static socklen_t abstract_size;

/* glibc has had a function of this name only since 2.33. */
static bool stat_at(int dir, const char *path, struct stat *about)
{
#ifdef FIRST_VERSION
    return syscall(SYS_newfstatat, dir, path, about, AT_EMPTY_PATH) == 0;
#else
    return fstatat(dir, path, about, AT_EMPTY_PATH) == 0;
#endif
}

bool is_ours(const struct descriptor *descriptor)
{
    struct stat about;
    return descriptor->number >= 0 && stat_at(descriptor->number, "", &about) && about.st_dev == descriptor->device &&
           about.st_ino == descriptor->inode;
}

void close_if_ours(struct descriptor *descriptor)
{
    if (is_ours(descriptor))
        close(descriptor->number);
    descriptor->number = -1;
}

/* -1 if there is no room. */
static int first_high_number(void)
{
    struct rlimit limit;
    if (getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur < LOWEST_LIMIT)
        return -1;
    return (limit.rlim_cur < HIGHEST_LIMIT ? (int)limit.rlim_cur : HIGHEST_LIMIT) - RESERVED;
}

/* The kernel gives out the lowest free number, which a program may count on. This frees it again at once. */
static struct descriptor move_high(int number, mode_t type)
{
    struct stat about;
    if (number < 0 || !stat_at(number, "", &about) || (about.st_mode & S_IFMT) != type)
        return (struct descriptor)NONE;
    struct descriptor low = {number, about.st_dev, about.st_ino};
    struct descriptor high = low;
    high.number = fcntl(number, F_DUPFD_CLOEXEC, first_high_number());
    close_if_ours(&low);
    return high;
}

static struct descriptor listen_on(const struct sockaddr_un *address, socklen_t size)
{
    struct descriptor listener = move_high(socket(AF_UNIX, SOCK_STREAM | SOCKET_FLAGS, 0), S_IFSOCK);
    if (listener.number < 0)
        return listener;
    if (bind(listener.number, (const struct sockaddr *)address, size) != 0 || listen(listener.number, MAX_CLIENTS) != 0)
        close_if_ours(&listener);
    return listener;
}

/* This one needs no access to the process's files in /proc, but belongs to its network namespace. */
static void listen_on_abstract_name(void)
{
    char space[32] = "";
    if (readlink("/proc/thread-self/ns/pid", space, sizeof space - 1) < 0)
        return;
    abstract_address = (struct sockaddr_un){.sun_family = AF_UNIX};
    char *name = abstract_address.sun_path + 1;
    int length = snprintf(name, sizeof abstract_address.sun_path - 1, "qpwatch.1/%s/%d", space, getpid());
    abstract_size = offsetof(struct sockaddr_un, sun_path) + 1 + length;
    listeners[ABSTRACT] = listen_on(&abstract_address, abstract_size);
}

/* This one can be reached from any network namespace. Its name is removed at once, so that nothing is left. */
static bool listen_on_file_in(const char *dir)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/.qpwatch-bridge.%d.%ld", dir, getpid(), (long)now.tv_nsec);
    listeners[UNLINKED] = listen_on(&address, sizeof address);
    if (listeners[UNLINKED].number < 0)
        return false;
    socket_file = move_high(open(address.sun_path, O_PATH | O_NOFOLLOW | O_CLOEXEC), S_IFSOCK);
    unlink(address.sun_path);
    if (socket_file.number < 0)
        close_if_ours(&listeners[UNLINKED]);
    return socket_file.number >= 0;
}

/* Runs in the thread that is starting UCX, so the program cannot be between two uses of a low number. */
bool open_listeners(void)
{
    if (first_high_number() < 0)
        return false;
    listen_on_abstract_name();
    if (!listen_on_file_in("/dev/shm"))
        listen_on_file_in("/tmp");
    return has_listeners();
}

/* False once the program has closed one. */
bool has_listeners(void)
{
    int open_count = 0;
    for (int i = 0; i < LISTENERS; i++) {
        if (listeners[i].number >= 0 && !is_ours(&listeners[i]))
            return false;
        open_count += listeners[i].number >= 0;
    }
    return open_count > 0;
}

void close_listeners(void)
{
    for (int i = 0; i < LISTENERS; i++)
        close_if_ours(&listeners[i]);
    close_if_ours(&socket_file);
}

static bool connect_once(const struct sockaddr_un *address, socklen_t size)
{
    int number = socket(AF_UNIX, SOCK_STREAM | SOCKET_FLAGS, 0);
    if (number < 0)
        return false;
    bool connected = connect(number, (const struct sockaddr *)address, size) == 0;
    close(number);
    return connected;
}

/* For the program's threads. It works on a listener that the program has closed too, which poll keeps alive. */
void wake_listener(void)
{
    if (listeners[ABSTRACT].number >= 0 && connect_once(&abstract_address, abstract_size))
        return;
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "/proc/thread-self/fd/%d", socket_file.number);
    if (is_ours(&socket_file))
        connect_once(&address, sizeof address);
}

static bool is_in_first_user_namespace(void)
{
    char space[32] = "";
    return readlink("/proc/thread-self/ns/user", space, sizeof space - 1) > 0 && !strcmp(space, "user:[4026531837]");
}

static bool is_owner(int number)
{
    struct ucred peer;
    socklen_t size = sizeof peer;
    if (getsockopt(number, SOL_SOCKET, SO_PEERCRED, &peer, &size) != 0 || peer.uid != geteuid())
        return false;
    /* In any other user namespace, every stranger shows as this uid. */
    return peer.uid != OVERFLOW_UID || is_in_first_user_namespace();
}

/* The next client, if it has the process's own uid. */
struct descriptor accept_owner(const struct descriptor *listener)
{
    struct descriptor client = move_high(accept4(listener->number, NULL, NULL, SOCKET_FLAGS), S_IFSOCK);
    if (client.number >= 0 && !is_owner(client.number))
        close_if_ours(&client);
    return client;
}

/* Counted without opening a descriptor; 0 if /proc does not say. */
int thread_count(void)
{
    struct stat about;
    return stat_at(AT_FDCWD, "/proc/self/task", &about) ? (int)about.st_nlink - 2 : 0;
}
