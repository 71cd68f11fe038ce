/* Finds each copy of UCX in the process, under any name, and answers requests from their trees. The trees are
 * served as one, which works because workers are named after their addresses. */
#include "bridge.h"

#include <dlfcn.h>
#include <errno.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

enum { MAX_ANSWER = 16 << 20, MAX_PATH = 1024 };

/* Not UCX's: says whether the hooks are in place. A bridge that lacks this file also lacks MARK_DIRTY. */
static const char PROTECTED_FILE[] = "/qpwatch/protected";

/* UCX's string buffer, whose layout differs between versions. */
struct text {
    _Alignas(16) char opaque[128];
};

static struct ucx {
    int8_t (*list)(const char *, void (*)(const char *, void *), void *);
    int8_t (*read)(const char *, struct text *);
    int8_t (*link)(const char *, struct text *);
    void (*text_init)(struct text *);
    const char *(*text_chars)(const struct text *);
    void (*text_free)(struct text *);
    remove_fn *remove;
    const void *cleanup;
    void (*set_dirty)(void *object, void (*refresh)(void *));
    /* From libuct, which has the first from 1.19 on, and the second before. */
    void (*set_iface_dirty)(void *iface);
    void (*refresh_iface)(void *iface);
} copies[MAX_COPIES];
static int copy_count;
static bool has_unusable_copy;

static struct ucx *copy_behind(void *handle)
{
    void *list = dlsym(handle, "ucs_vfs_path_list_dir");
    for (int i = 0; i < copy_count; i++)
        if (copies[i].list == list)
            return &copies[i];
    return NULL;
}

static void adopt_libucs(const struct library *library, void *handle)
{
    (void)library;
    if (copy_behind(handle) || copy_count == MAX_COPIES)
        return;
    struct ucx ucx = {
        .list = dlsym(handle, "ucs_vfs_path_list_dir"),
        .read = dlsym(handle, "ucs_vfs_path_read_file"),
        .link = dlsym(handle, "ucs_vfs_path_get_link"),
        .text_init = dlsym(handle, "ucs_string_buffer_init"),
        .text_chars = dlsym(handle, "ucs_string_buffer_cstr"),
        .text_free = dlsym(handle, "ucs_string_buffer_cleanup"),
        .remove = dlsym(handle, "ucs_vfs_obj_remove"),
        .cleanup = dlsym(handle, "ucs_class_call_cleanup_chain"),
        .set_dirty = dlsym(handle, "ucs_vfs_obj_set_dirty"),
    };
    bool is_usable = ucx.list && ucx.read && ucx.link && ucx.text_init && ucx.text_chars && ucx.text_free;
    has_unusable_copy |= !is_usable;
    /* Registered after libucs has loaded, so it runs before libucs's destructors do. */
    if (is_usable && atexit(end_all_calls) == 0)
        copies[copy_count++] = ucx;
}

static void adopt_libuct(const struct library *library, void *handle)
{
    (void)library;
    struct ucx *ucx = copy_behind(handle);
    if (ucx) {
        ucx->set_iface_dirty = dlsym(handle, "uct_iface_vfs_set_dirty");
        ucx->refresh_iface = dlsym(handle, "uct_iface_vfs_refresh");
    }
}

remove_fn *remove_function_beside(const void *cleanup_function)
{
    for (int i = 0; i < copy_count; i++)
        if (copies[i].cleanup == cleanup_function)
            return copies[i].remove;
    return NULL;
}

/* Takes in the libraries that were loaded since the last time. It waits for the loader's lock, so it must not run
 * within the guard: a library's constructor may be creating an endpoint. */
void prepare_tree(void)
{
    static unsigned long long handled;
    while (!begin_call()) {
        if (calls_have_ended())
            return;
        poll(NULL, 0, 1);
    }
    unsigned long long changes = library_changes();
    if (changes != handled) {
        bool all = pin_libraries(is_named, "libucs", adopt_libucs);
        all &= pin_libraries(is_named, "libuct", adopt_libuct);
        all &= redirect_imports();
        if (all)
            handled = changes;
    }
    restore_redirections();
    end_call();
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

/* Reads a file or a link. `answer` may be NULL. */
static bool get_text(const struct ucx *ucx, char operation, const char *path, struct answer *answer)
{
    struct text text;
    ucx->text_init(&text);
    bool found = (operation == READ ? ucx->read : ucx->link)(path, &text) == 0;
    if (found && answer)
        append(answer, ucx->text_chars(&text), strlen(ucx->text_chars(&text)));
    ucx->text_free(&text);
    return found;
}

/* The address in a path that ends with /iface/0xADDRESS, or NULL. Recent versions of strtoul need a recent glibc. */
static void *iface_address(const char *path)
{
    static const char prefix[] = "/iface/0x", digits[] = "0123456789abcdef";
    const char *name = strstr(path, prefix);
    if (!name)
        return NULL;
    uintptr_t address = 0;
    for (name += strlen(prefix); *name; name++) {
        const char *digit = strchr(digits, *name);
        if (!digit)
            return NULL;
        address = address << 4 | (digit - digits);
    }
    return (void *)address;
}

/* Says whether this copy has that interface. */
static bool mark_dirty(const struct ucx *ucx, const char *path, struct answer *answer)
{
    static const char link_name[] = "/memory_domain";
    char link[MAX_PATH + sizeof link_name];
    void *iface = iface_address(path);
    if (!iface || strlen(path) > MAX_PATH)
        return false;
    /* Every interface has this link, and reading it starts no refresh. */
    if (!get_text(ucx, LINK, strcat(strcpy(link, path), link_name), NULL))
        return false;
    if (ucx->set_iface_dirty)
        ucx->set_iface_dirty(iface);
    else if (ucx->set_dirty && ucx->refresh_iface)
        ucx->set_dirty(iface, ucx->refresh_iface);
    else
        answer->head.error = EOPNOTSUPP;
    return true;
}

static bool ask_copy(const struct ucx *ucx, char operation, const char *path, struct answer *answer)
{
    switch (operation) {
    case LIST: return ucx->list(path, append_name, answer) == 0;
    case MARK_DIRTY: return mark_dirty(ucx, path, answer);
    default: return get_text(ucx, operation, path, answer);
    }
}

static void ask_copies(char operation, const char *path, struct answer *answer)
{
    bool found = false;
    for (int i = 0; i < copy_count && (operation == LIST || !found); i++)
        found |= ask_copy(&copies[i], operation, path, answer);
    if (!found)
        answer->head.error = ENOENT;
}

/* Waits until the program is in no change and no fork. Fails if it is exiting. */
static bool begin_reading(void)
{
    while (!calls_have_ended() && begin_request()) {
        if (begin_call())
            return true;
        end_request();
        poll(NULL, 0, 1);
    }
    return false;
}

void ask_tree(char operation, const char *path, struct answer *answer)
{
    answer->head = (struct head){0};
    prepare_tree();
    if (!copy_count && has_unusable_copy) {
        /* A UCX from before 1.12 has no tree to speak of, which must not look like an empty one. */
        answer->head.error = ENOSYS;
    } else if (operation == READ && strcmp(path, PROTECTED_FILE) == 0) {
        append(answer, is_protected() ? "1\n" : "0\n", 2);
    } else if (begin_reading()) {
        ask_copies(operation, path, answer);
        end_call();
        end_request();
    } else {
        answer->head.error = ENOTCONN;
    }
    if (answer->head.error)
        answer->head.length = 0;
}
