/* Finds each libucs in the process, under any name, and reads its tree while that is safe. */
#include "bridge.h"

#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <link.h>
#include <poll.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_COPIES = 8, MAX_ANSWER = 16 << 20, MAX_WAIT_MS = 500 };

/* UCX's string buffer, whose layout differs between versions. */
struct text {
    _Alignas(16) char opaque[128];
};

/* A wheel's UCX can share a process with the site's. Their trees are served as one, which works
 * because workers are named after their addresses. */
static struct ucs {
    ElfW(Addr) base;
    int8_t (*list)(const char *, void (*)(const char *, void *), void *);
    int8_t (*read)(const char *, struct text *);
    int8_t (*link)(const char *, struct text *);
    void (*text_init)(struct text *);
    const char *(*text_chars)(const struct text *);
    void (*text_free)(struct text *);
} copies[MAX_COPIES];
static int copy_count;

static atomic_bool closed;
/* Calls into UCX or the loader that are under way, and forks that want there to be none. */
static atomic_int busy, holders;

struct search {
    const char *stem;
    int skip;
    ElfW(Addr) base;
    char *path;       /* PATH_MAX bytes, or NULL */
    const void *code; /* which the library must hold, or NULL */
};

static bool holds(const struct dl_phdr_info *library, const void *code)
{
    for (const ElfW(Phdr) *part = library->dlpi_phdr; part < library->dlpi_phdr + library->dlpi_phnum; part++)
        if (part->p_type == PT_LOAD && (ElfW(Addr))code - library->dlpi_addr - part->p_vaddr < part->p_memsz)
            return true;
    return false;
}

/* Matches STEM.so.0, and STEM-1a2b3c.so.0 as wheels rename it. */
static int match(struct dl_phdr_info *library, size_t size, void *argument)
{
    (void)size;
    struct search *search = argument;
    const char *slash = strrchr(library->dlpi_name, '/');
    const char *name = slash ? slash + 1 : library->dlpi_name;
    size_t length = strlen(search->stem);
    if (strncmp(name, search->stem, length) != 0 || (name[length] != '.' && name[length] != '-'))
        return 0;
    if ((search->code && !holds(library, search->code)) || strlen(library->dlpi_name) >= PATH_MAX || search->skip-- > 0)
        return 0;
    search->base = library->dlpi_addr;
    if (search->path)
        strcpy(search->path, library->dlpi_name);
    return 1;
}

/* Each side raises its own count and then reads the other's, so they never both go ahead. */
static bool enter(void)
{
    busy++;
    if (!holders)
        return true;
    busy--;
    return false;
}

/* A child that was forked during this would find the loader's list locked for good. During a fork
 * it does not wait, as the caller may be one of the fork's own handlers. */
static bool find(struct search search)
{
    if (!enter())
        return false;
    bool found = dl_iterate_phdr(match, &search);
    busy--;
    return found;
}

bool ucs_mapped(void)
{
    return find((struct search){.stem = "libucs"});
}

bool is_in_ucs(const void *code)
{
    return find((struct search){.stem = "libucs", .code = code});
}

bool fuse_module_mapped(void)
{
    return find((struct search){.stem = "libucs_fuse"});
}

static void adopt(const char *path, ElfW(Addr) base)
{
    for (int i = 0; i < copy_count; i++)
        if (copies[i].base == base)
            return;
    /* Pinned, so that no dlclose takes the code away during a call. */
    void *library = copy_count < MAX_COPIES ? dlopen(path, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE) : NULL;
    if (!library)
        return;
    struct ucs ucs = {base,
                      dlsym(library, "ucs_vfs_path_list_dir"),
                      dlsym(library, "ucs_vfs_path_read_file"),
                      dlsym(library, "ucs_vfs_path_get_link"),
                      dlsym(library, "ucs_string_buffer_init"),
                      dlsym(library, "ucs_string_buffer_cstr"),
                      dlsym(library, "ucs_string_buffer_cleanup")};
    if (!ucs.list || !ucs.read || !ucs.link || !ucs.text_init || !ucs.text_chars || !ucs.text_free)
        return;
    /* Registered after libucs has loaded, so it runs before libucs's destructors do. */
    if (atexit(close_tree) == 0)
        copies[copy_count++] = ucs;
}

/* Says whether any libucs is mapped, usable or not. */
static bool adopt_all(void)
{
    char path[PATH_MAX];
    for (int found = 0;; found++) {
        struct search search = {.stem = "libucs", .skip = found, .path = path};
        if (!dl_iterate_phdr(match, &search))
            return found > 0;
        adopt(path, search.base);
    }
}

static void append(struct answer *answer, const char *bytes, size_t length)
{
    size_t needed = answer->head.length + length;
    if (needed > answer->room) {
        char *grown = needed <= MAX_ANSWER ? realloc(answer->bytes, 2 * needed) : NULL;
        if (!grown) {
            answer->head.error = ENOMEM;
            return;
        }
        answer->bytes = grown;
        answer->room = 2 * needed;
    }
    if (length)
        memcpy(answer->bytes + answer->head.length, bytes, length);
    answer->head.length = needed;
}

static void append_name(const char *name, void *answer)
{
    append(answer, name, strlen(name) + 1);
}

static bool ask_copy(const struct ucs *ucs, char operation, const char *path, struct answer *answer)
{
    if (operation == LIST)
        return ucs->list(path, append_name, answer) == 0;
    struct text text;
    ucs->text_init(&text);
    bool found = (operation == READ ? ucs->read : ucs->link)(path, &text) == 0;
    if (found)
        append(answer, ucs->text_chars(&text), strlen(ucs->text_chars(&text)));
    ucs->text_free(&text);
    return found;
}

static void ask_copies(char operation, const char *path, struct answer *answer)
{
    /* A UCX from before 1.12 has no tree to speak of, which must not look like an empty one. */
    if ((operation == LIST || !copy_count) && adopt_all() && !copy_count) {
        answer->head.error = ENOSYS;
        return;
    }
    bool found = false;
    for (int i = 0; i < copy_count && (operation == LIST || !found); i++)
        found |= ask_copy(&copies[i], operation, path, answer);
    if (!found)
        answer->head.error = ENOENT;
}

void ask_tree(char operation, const char *path, struct answer *answer)
{
    answer->head = (struct head){0};
    while (!enter())
        poll(NULL, 0, 1);
    if (closed)
        answer->head.error = ENOTCONN;
    else
        ask_copies(operation, path, answer);
    busy--;
    if (answer->head.error)
        answer->head.length = 0;
}

/* A call takes microseconds. The bound is for a program that forks or exits from a signal
 * handler, while it holds the lock of UCX's that the call is waiting for. */
static void await_call(void)
{
    int saved = errno;
    for (int waited = 0; busy > 0 && waited < MAX_WAIT_MS; waited++)
        poll(NULL, 0, 1);
    errno = saved;
}

/* Keeps a child of fork from inheriting UCX's tree locked and half changed. */
void hold_tree(void)
{
    holders++;
    await_call();
}

void release_tree(void)
{
    holders--;
}

void release_tree_in_child(void)
{
    holders = 0;
    busy = 0;
}

void close_tree(void)
{
    if (!atomic_exchange(&closed, true))
        await_call();
}
