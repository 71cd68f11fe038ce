/* races MODE LIBUCP...: sets up one of the races in UCX's tree, so that it happens every time. Each UCX is loaded
 * late and privately, as Python loads it. It prints its pid whenever it is ready for a request. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>
#include <unistd.h>

#define UCP(ucx, function) ((__typeof__(&function))dlsym((ucx)->library, #function))

struct ucx {
    void *library;
    ucp_context_h context;
    ucp_worker_h worker;
};

typedef void show_fn(void *object, void *text, void *pointer, uint64_t number);

static atomic_bool read_began, reading, never_finish;

static void check(int holds, const char *what)
{
    if (!holds) {
        fprintf(stderr, "races: %s\n", what);
        _exit(1);
    }
}

static void announce(void)
{
    printf("%d\n", getpid());
    fflush(stdout);
}

static void start(struct ucx *ucx, const char *libucp, int flags)
{
    ucx->library = dlopen(libucp, flags | RTLD_LOCAL);
    check(ucx->library != NULL, "UCX did not load");
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_TAG};
    check(UCP(ucx, ucp_init_version)(1, 12, &features, NULL, &ucx->context) == UCS_OK, "UCX did not start");
    check(UCP(ucx, ucp_worker_create)(ucx->context, &(ucp_worker_params_t){0}, &ucx->worker) == UCS_OK, "no worker");
}

static void show_slowly(void *object, void *text, void *pointer, uint64_t number)
{
    (void)object, (void)text, (void)pointer, (void)number;
    reading = 1;
    read_began = 1;
    do
        usleep(300000);
    while (never_finish);
    reading = 0;
}

/* Destroys the worker while /slow is being read. The file hangs below the root, so no outcome frees it. */
static void destroy_during_read(struct ucx *ucx, int copy)
{
    int8_t (*add_file)(void *, show_fn *, void *, uint64_t, const char *, ...) =
        dlsym(ucx->library, "ucs_vfs_obj_add_ro_file");
    check(add_file(NULL, show_slowly, NULL, 0, "slow%d", copy) == UCS_OK, "the file was not added");
    announce();
    while (!atomic_exchange(&read_began, 0))
        usleep(1000);
    UCP(ucx, ucp_worker_destroy)(ucx->worker);
}

static void refresh_nothing(void *object) { (void)object; }

/* Makes the next listing of each interface named on standard input clear its flag and add nothing. */
static void lose_refreshes(struct ucx *ucx)
{
    void (*set_dirty)(void *, void (*)(void *)) = dlsym(ucx->library, "ucs_vfs_obj_set_dirty");
    announce();
    for (void *iface; scanf("%p", &iface) == 1; announce())
        set_dirty(iface, refresh_nothing);
}

int main(int count, char **words)
{
    struct ucx copies[4];
    const char *mode = words[1];
    int copy_count = count - 2;
    for (int copy = 0; copy < copy_count; copy++)
        start(&copies[copy], words[2 + copy], strcmp(mode, "remove-lazily") == 0 ? RTLD_LAZY : RTLD_NOW);
    if (strcmp(mode, "lose-refresh") == 0) {
        lose_refreshes(&copies[0]);
    } else if (strcmp(mode, "deadlock") == 0) {
        never_finish = 1;
        destroy_during_read(&copies[0], 0);
    } else {
        for (int copy = 0; copy < copy_count; copy++) {
            destroy_during_read(&copies[copy], copy);
            check(!reading, "a removal overlapped a read");
        }
    }
    _exit(0);
}
