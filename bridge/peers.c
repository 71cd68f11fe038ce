/* With QPWATCH_PEERS=1: logs the peer of each QP that is connected, for qpwatch to read from memory.
 *
 * Programs reach ibv_modify_qp in ways that cannot be wrapped, such as dlvsym. But each provider then calls one of two
 * private functions of libibverbs through its own global offset table, which also says which copy of it is meant. */
#include "bridge.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* The versions of the private interface in which both functions are known to take the arguments below. */
#define PRIVATE_VERSION "IBVERBS_PRIVATE_"
enum { OLDEST_VERSION = 25, NEWEST_VERSION = 65 };

/* The starts of the public ibv_device, ibv_context, ibv_qp and ibv_qp_attr. */
struct device {
    void *unused[2];
    int node_type, transport_type;
    char name[64];
};
struct context {
    const struct device *device;
};
struct qp {
    const struct context *context;
    void *unused[5];
    uint32_t handle, number;
};
struct attributes {
    uint32_t unused[7];
    uint32_t peer_number;
    uint32_t access_and_capacities[6];
    uint8_t gid[16];
    uint8_t rest_of_route[8];
    uint16_t lid;
    uint8_t service_level, path_bits, rate, is_global;
};
enum { SETS_ADDRESS = 1 << 7, SETS_PEER_NUMBER = 1 << 20 };

/* crates/sources/src/connections.rs reads these two. The entries are a ring. */
struct entry {
    _Atomic uint32_t serial; /* from 1, and 0 while it is written */
    uint32_t number, peer_number, lid;
    uint8_t gid[16];
    char device[64];
};
enum { CAPACITY = 16384 };
static volatile struct {
    char mark[8];
    _Atomic uint64_t count;
    struct entry *entries;
} connections = {.mark = {'q', 'p', 'w', 'p', 'e', 'e', 'r', '1'}};

static void log_connection(const struct qp *qp, const struct attributes *attributes, int mask)
{
    if (!(mask & SETS_ADDRESS) || !(mask & SETS_PEER_NUMBER))
        return;
    uint64_t at = connections.count++;
    struct entry *entry = &connections.entries[at % CAPACITY];
    entry->serial = 0;
    entry->number = qp->number;
    entry->peer_number = attributes->peer_number;
    entry->lid = attributes->lid;
    memset(entry->gid, 0, sizeof entry->gid);
    if (attributes->is_global)
        memcpy(entry->gid, attributes->gid, sizeof entry->gid);
    memcpy(entry->device, qp->context->device->name, sizeof entry->device);
    entry->serial = at + 1;
}

typedef int modify_fn(struct qp *, struct attributes *, int mask, void *command, size_t);
typedef int modify_extended_fn(struct qp *, struct attributes *, int mask, void *command, size_t, void *answer, size_t);

enum { MODIFY, MODIFY_EXTENDED, FUNCTIONS };
/* Of the first copy of libibverbs that is met. The providers of any other are left alone. */
static void *_Atomic originals[FUNCTIONS];

static int modify(struct qp *qp, struct attributes *attributes, int mask, void *command, size_t size)
{
    int error = ((modify_fn *)originals[MODIFY])(qp, attributes, mask, command, size);
    if (!error)
        log_connection(qp, attributes, mask);
    return error;
}

static int modify_extended(struct qp *qp, struct attributes *attributes, int mask, void *command, size_t size,
                           void *answer, size_t answer_size)
{
    modify_extended_fn *original = originals[MODIFY_EXTENDED];
    int error = original(qp, attributes, mask, command, size, answer, answer_size);
    if (!error)
        log_connection(qp, attributes, mask);
    return error;
}

static const struct {
    const char *name;
    void *wrapper;
} functions[FUNCTIONS] = {
    [MODIFY] = {"ibv_cmd_modify_qp", modify},
    [MODIFY_EXTENDED] = {"ibv_cmd_modify_qp_ex", modify_extended},
};

static bool is_provider_to_wrap(const struct library *library, const void *unused)
{
    (void)unused;
    const char *version = needed_version(library, PRIVATE_VERSION);
    if (!version || atoi(version) < OLDEST_VERSION || atoi(version) > NEWEST_VERSION)
        return false;
    for (int i = 0; i < FUNCTIONS; i++) {
        void *_Atomic *place = find_import(library, functions[i].name);
        if (place && *place != functions[i].wrapper)
            return true;
    }
    return false;
}

static void wrap_provider(const struct library *library, void *handle)
{
    if (!connections.entries) {
        size_t size = CAPACITY * sizeof(struct entry);
        void *entries = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (entries == MAP_FAILED)
            return;
        connections.entries = entries;
    }
    for (int i = 0; i < FUNCTIONS; i++) {
        void *_Atomic *place = find_import(library, functions[i].name);
        void *original = place ? target_of(library, handle, place, functions[i].name) : NULL;
        if (!originals[i])
            originals[i] = original;
        if (original && original == originals[i] && make_writable((void *)place))
            *place = functions[i].wrapper;
    }
}

/* Wraps the providers that have been loaded since the last call. NCCL and UCX each start a thread after they have
 * loaded them, and before they connect a QP. */
void wrap_new_providers(void)
{
    static atomic_flag is_busy = ATOMIC_FLAG_INIT;
    static unsigned long long seen;
    if (!begin_call())
        return;
    if (!atomic_flag_test_and_set(&is_busy)) {
        unsigned long long changes = library_changes();
        if (changes != seen && pin_libraries(is_provider_to_wrap, NULL, wrap_provider))
            seen = changes;
        atomic_flag_clear(&is_busy);
    }
    end_call();
}
