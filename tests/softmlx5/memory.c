/* The adapter's DMA: access to a client's memory, directly or through its registered regions. */
#include "adapter.h"
#include <dirent.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/uio.h>

/* A thread that has exited has no memory, and that can be the main thread of a live process. */
static bool switch_thread(struct client *client)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/task", client->pid);
    DIR *threads = opendir(path);
    bool switched = false;
    for (struct dirent *entry; threads && !switched && (entry = readdir(threads));) {
        pid_t thread = atoi(entry->d_name);
        switched = thread > 0 && thread != client->pid && thread != client->thread;
        if (switched)
            client->thread = thread;
    }
    if (threads)
        closedir(threads);
    return switched;
}

static size_t transfer(typeof(process_vm_readv) *copy, struct client *client, const struct iovec *here,
                       const struct iovec *there, int count)
{
    ssize_t copied = copy(client->thread, here, count, there, count, 0);
    client->has_exited = copied < 0 && errno == ESRCH;
    if (client->has_exited && switch_thread(client)) {
        copied = copy(client->thread, here, count, there, count, 0);
        client->has_exited = copied < 0 && errno == ESRCH;
    }
    return MAX(copied, 0);
}

/* Gives the number of bytes read, which ends at the first range that is not mapped. */
size_t read_client_ranges(struct client *client, const struct iovec *here, const struct iovec *there, int count)
{
    return count ? transfer(process_vm_readv, client, here, there, count) : 0;
}

bool read_client(struct client *client, uint64_t from, void *to, size_t size)
{
    struct iovec here = {to, size}, there = {(void *)from, size};
    return size == 0 || transfer(process_vm_readv, client, &here, &there, 1) == size;
}

bool write_client(struct client *client, uint64_t to, const void *from, size_t size)
{
    struct iovec here = {(void *)from, size}, there = {(void *)to, size};
    return size == 0 || transfer(process_vm_writev, client, &here, &there, 1) == size;
}

/* Copies between a region and `bytes`, in the direction that `access` implies. */
bool access_region(struct qp *qp, __be32 key, __be64 address, void *bytes, size_t size, uint32_t access)
{
    if (size == 0)
        return true;
    struct client *client = qp->object.client;
    struct mr *mr = find_object(client->node, be32toh(key) >> KEY_SHIFT, MR);
    if (!mr || mr->object.client != client || (mr->access & access) != access)
        return false;
    uint64_t offset = be64toh(address) - mr->iova;
    if (offset > mr->length || size > mr->length - offset)
        return false;
    if (access & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE))
        return write_client(client, mr->start + offset, bytes, size);
    return read_client(client, mr->start + offset, bytes, size);
}

/* Adds up a request's data segments, and copies their data unless `to` is NULL. Fails with -1. */
int64_t gather(struct qp *qp, const struct wqe *wqe, char *to)
{
    int64_t total = 0;
    for (const char *at = wqe->at; at < wqe->end;) {
        const struct mlx5_wqe_data_seg *segment = (const void *)at;
        const char *inline_data = at + sizeof segment->byte_count;
        bool is_inline = be32toh(segment->byte_count) & MLX5_INLINE_SEG;
        uint32_t size = be32toh(segment->byte_count) & ~MLX5_INLINE_SEG;
        at += is_inline ? roundup(sizeof segment->byte_count + size, SEGMENT) : SEGMENT;
        if (at > wqe->end || total + size > MAX_MESSAGE)
            return -1;
        if (to && is_inline)
            memcpy(to + total, inline_data, size);
        else if (to && !access_region(qp, segment->lkey, segment->addr, to + total, size, 0))
            return -1;
        total += size;
    }
    return total;
}

/* Spreads `size` bytes over the buffers that the data segments name. */
int scatter(struct qp *qp, const void *segments, const void *end, char *from, size_t size)
{
    for (const struct mlx5_wqe_data_seg *segment = segments; size > 0; segment++) {
        if ((const void *)segment >= end || be32toh(segment->lkey) == MLX5_INVALID_LKEY)
            return SYNDROME(LOCAL_LENGTH);
        size_t part = MIN(size, be32toh(segment->byte_count));
        if (!access_region(qp, segment->lkey, segment->addr, from, part, IBV_ACCESS_LOCAL_WRITE))
            return SYNDROME(LOCAL_PROT);
        from += part;
        size -= part;
    }
    return DONE;
}
