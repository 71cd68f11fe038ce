/* The four functions through which UCX changes what a request reads, each wrapped in the guard.
 * None is on the path of a send or a receive, except ucs_ptr_array_insert with hardware tag matching. */
#include "bridge.h"

#include <stdatomic.h>
#include <string.h>

enum { REMOVE, CREATE, INSERT, CLEANUP, HOOKS };

static const char *const names[HOOKS] = {
    [REMOVE] = "ucs_vfs_obj_remove",
    [CREATE] = "uct_ep_create",
    [INSERT] = "ucs_ptr_array_insert",
    [CLEANUP] = "ucs_class_call_cleanup_chain",
};

/* The start of UCX's ucs_class_t. */
struct ucs_class {
    const char *name;
};

typedef int8_t create_fn(const void *parameters, void *endpoint);
typedef unsigned insert_fn(void *array, void *element);
typedef void cleanup_fn(const struct ucs_class *class, void *object, int limit);

/* Each copy of UCX has its own function, and so its own wrapper. Set before that wrapper is first used. */
static void *_Atomic originals[HOOKS][MAX_COPIES];
static remove_fn *_Atomic remove_after_cleanup[MAX_COPIES];

/* UCX drops its lock while it reads a file, and a removal then frees the node that is being read. */
static void remove_node(int copy, void *object)
{
    bool began = begin_change();
    ((remove_fn *)originals[REMOVE][copy])(object);
    end_change(began);
}

/* An RC endpoint joins the list that a listing walks before it has its QP. */
static int8_t create_endpoint(int copy, const void *parameters, void *endpoint)
{
    bool began = begin_change();
    int8_t status = ((create_fn *)originals[CREATE][copy])(parameters, endpoint);
    end_change(began);
    return status;
}

/* A UD endpoint that a peer asks for bypasses uct_ep_create, and can move the array that a listing walks. */
static unsigned insert_element(int copy, void *array, void *element)
{
    bool began = begin_change();
    unsigned index = ((insert_fn *)originals[INSERT][copy])(array, element);
    end_change(began);
    return index;
}

/* An endpoint leaves its interface's list in its destructor, which for UD runs minutes after UCX removed its
 * directory. A listing in between puts the directory back, and UCX would leave it to show freed memory. */
static void clean_up_object(int copy, const struct ucs_class *class, void *object, int limit)
{
    bool is_endpoint = strstr(class->name, "_ep_t") != NULL;
    bool began = is_endpoint && begin_change();
    ((cleanup_fn *)originals[CLEANUP][copy])(class, object, limit);
    if (is_endpoint && !calls_have_ended())
        remove_after_cleanup[copy](object);
    end_change(began);
}

#define FOR_EACH_COPY(macro) macro(0) macro(1) macro(2) macro(3) macro(4) macro(5) macro(6) macro(7)

#define DEFINE_WRAPPERS(copy)                                                                                          \
    static void remove_##copy(void *object) { remove_node(copy, object); }                                             \
    static int8_t create_##copy(const void *parameters, void *out) { return create_endpoint(copy, parameters, out); }  \
    static unsigned insert_##copy(void *array, void *element) { return insert_element(copy, array, element); }         \
    static void cleanup_##copy(const struct ucs_class *class, void *object, int limit)                                 \
    {                                                                                                                  \
        clean_up_object(copy, class, object, limit);                                                                   \
    }
FOR_EACH_COPY(DEFINE_WRAPPERS)

#define LIST_WRAPPERS(copy)                                                                                            \
    {[REMOVE] = remove_##copy, [CREATE] = create_##copy, [INSERT] = insert_##copy, [CLEANUP] = cleanup_##copy},
static void *const wrappers[MAX_COPIES][HOOKS] = {FOR_EACH_COPY(LIST_WRAPPERS)};

/* -1 if the function is not wrapped. */
int hook_named(const char *name)
{
    for (int hook = 0; hook < HOOKS; hook++)
        if (strcmp(name, names[hook]) == 0)
            return hook;
    return -1;
}

/* A function that calls `original` within the guard, or NULL if there is none to be had. */
void *wrapper_for(int hook, void *original)
{
    for (int copy = 0; copy < MAX_COPIES; copy++) {
        if (!originals[hook][copy]) {
            if (hook == CLEANUP) {
                remove_after_cleanup[copy] = remove_function_beside(original);
                if (!remove_after_cleanup[copy])
                    return NULL;
            }
            originals[hook][copy] = original;
        }
        if (originals[hook][copy] == original)
            return wrappers[copy][hook];
    }
    return NULL;
}
