/* Preloaded. Sends what libibverbs writes to a uverbs device to the server instead, and starts no thread.
 * The device is a null device, whose ioctl already fails with ENOTTY, so libibverbs falls back to write. */
#include "protocol.h"
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <rdma/ib_user_verbs.h>
#include <stdarg.h>
#include <stdbool.h>
#include <string.h>
#include <sys/mman.h>

#define DEVICE_PREFIX "/dev/infiniband/uverbs"
#define REGISTER_SPACE ((off_t)1 << 40)
enum { MAX_FD = 65536 };

/* libc's own function of this name. */
#define NEXT(name)                         \
    ({                                     \
        static typeof(name) *next;         \
        if (!next)                         \
            next = dlsym(RTLD_NEXT, #name); \
        next;                              \
    })

/* By descriptor. */
static struct device {
    bool is_open;
    int socket;
    int copy; /* still the device once the descriptor is not, so that /proc shows it open; or -1 */
} devices[MAX_FD];

static pthread_mutex_t one_request_at_a_time = PTHREAD_MUTEX_INITIALIZER;

static struct device *device_of(int fd) { return fd >= 0 && fd < MAX_FD && devices[fd].is_open ? &devices[fd] : NULL; }

static int fail(int error)
{
    errno = error;
    return -1;
}

int open(const char *path, int flags, ...)
{
    va_list rest;
    va_start(rest, flags);
    bool has_mode = flags & O_CREAT || (flags & O_TMPFILE) == O_TMPFILE;
    int fd = NEXT(open)(path, flags, has_mode ? va_arg(rest, mode_t) : 0);
    va_end(rest);
    if (fd < 0 || strncmp(path, DEVICE_PREFIX, strlen(DEVICE_PREFIX)) != 0)
        return fd;

    int socket = fd < MAX_FD ? connect_to(NODE_SOCKET) : -1;
    if (socket < 0) {
        close(fd);
        return fail(ENODEV);
    }
    devices[fd] = (struct device){.is_open = true, .socket = socket, .copy = -1};
    return fd;
}
int open64(const char *, int, ...) __attribute__((alias("open")));

int close(int fd)
{
    struct device *device = device_of(fd);
    if (device) {
        device->is_open = false;
        NEXT(close)(device->socket);
        if (device->copy >= 0)
            NEXT(close)(device->copy);
    }
    return NEXT(close)(fd);
}

/* Both ends of a pipe in one descriptor, so that it never reads as ended. */
static int make_event_pipe(void)
{
    int ends[2];
    char path[48];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return -1;
    snprintf(path, sizeof path, "/proc/thread-self/fd/%d", ends[0]);
    int fd = open(path, O_RDWR | O_CLOEXEC);
    close(ends[0]);
    close(ends[1]);
    return fd;
}

/* Puts sparse memory under the descriptor, for the register pages that get mapped from it.
 * Nobody reads them. To take over mmap would not do: UCX's memory hooks go straight to libc's. */
static void make_mappable(int fd)
{
    int memory = memfd_create("softmlx5-registers", MFD_CLOEXEC);
    if (memory >= 0 && ftruncate(memory, REGISTER_SPACE) == 0) {
        devices[fd].copy = fcntl(fd, F_DUPFD_CLOEXEC, 3);
        dup3(memory, fd, O_CLOEXEC);
    }
    close(memory);
}

/* Gives the server's errno. */
static int ask(const struct device *device, const struct request *request, size_t size)
{
    int error = EIO;
    pthread_mutex_lock(&one_request_at_a_time);
    if (TEMP_FAILURE_RETRY(send(device->socket, request, offsetof(struct request, bytes) + size, MSG_NOSIGNAL)) > 0)
        TEMP_FAILURE_RETRY(recv(device->socket, &error, sizeof error, 0));
    pthread_mutex_unlock(&one_request_at_a_time);
    return error;
}

ssize_t write(int fd, const void *bytes, size_t size)
{
    struct device *device = device_of(fd);
    if (!device)
        return NEXT(write)(fd, bytes, size);

    struct request request = {.event_fd = -1};
    if (size < sizeof(struct ib_uverbs_cmd_hdr) || size > sizeof request.bytes)
        return fail(EINVAL);
    memcpy(request.bytes, bytes, size);
    uint32_t command = ((const struct ib_uverbs_cmd_hdr *)bytes)->command;
    if (command == IB_USER_VERBS_CMD_GET_CONTEXT || command == IB_USER_VERBS_CMD_CREATE_COMP_CHANNEL) {
        request.event_fd = make_event_pipe();
        if (request.event_fd < 0)
            return -1;
    }

    int error = ask(device, &request, size);
    if (error) {
        if (request.event_fd >= 0)
            close(request.event_fd);
        return fail(error);
    }
    if (command == IB_USER_VERBS_CMD_GET_CONTEXT)
        make_mappable(fd);
    return size;
}
