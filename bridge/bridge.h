/* The preloaded bridge: serves the tree that every UCX keeps in memory, on a Unix socket.
 * docs/bridge.md has the protocol, and the list of what a program can notice. */
#pragma once
#define _GNU_SOURCE
#include <features.h>
#include <limits.h>
#include <link.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>
#include <sys/types.h>

/* A job's container may have an older glibc than the machine that built this. Version 2.34
 * gave these functions new symbol versions, so ask for the first ones. */
#if defined(__GLIBC__) && defined(__x86_64__)
#define FIRST_VERSION "GLIBC_2.2.5"
#elif defined(__GLIBC__) && (defined(__aarch64__) || (defined(__powerpc64__) && defined(__LITTLE_ENDIAN__)))
#define FIRST_VERSION "GLIBC_2.17"
#endif
#ifdef FIRST_VERSION
__asm__(".symver dlopen, dlopen@" FIRST_VERSION);
__asm__(".symver dlsym, dlsym@" FIRST_VERSION);
__asm__(".symver pthread_attr_setstacksize, pthread_attr_setstacksize@" FIRST_VERSION);
__asm__(".symver pthread_join, pthread_join@" FIRST_VERSION);
__asm__(".symver pthread_key_create, pthread_key_create@" FIRST_VERSION);
__asm__(".symver pthread_setspecific, pthread_setspecific@" FIRST_VERSION);
#endif

#define EXPORTED __attribute__((visibility("default")))
#define COUNT(array) (sizeof(array) / sizeof *(array))

/* Copies of UCX in one process: a wheel's can share it with the site's. */
enum { MAX_COPIES = 8 };
enum { MAX_CLIENTS = 16 };

/* The first byte of a request. */
enum { LIST = 'L', READ = 'R', LINK = 'K', MARK_DIRTY = 'D' };

struct head {
    uint32_t error; /* an errno, or 0 */
    uint32_t length;
};

struct answer {
    struct head head;
    char *bytes;
    size_t room;
};

/* environment.c: where the bridge stays off, and what it tells sanitizers and container runtimes. */
bool is_unwanted(void);
bool wants_peers(void);
void stay_out_of_containers(void);

/* sockets.c: the bridge's descriptors. A program may close one and reuse its number, so each is known by its inode. */
struct descriptor {
    int number; /* -1 for none */
    dev_t device;
    ino_t inode;
};
enum { LISTENERS = 2 };
extern struct descriptor listeners[LISTENERS];
bool is_ours(const struct descriptor *descriptor);
void close_if_ours(struct descriptor *descriptor);
bool open_listeners(void);
bool has_listeners(void);
void close_listeners(void);
void wake_listener(void);
struct descriptor accept_owner(const struct descriptor *listener);
int thread_count(void);

/* serve.c: the bridge's thread. */
void *serve(void *unused);
void prepare_to_serve(void);
void ask_to_stop(void);
bool is_asked_to_stop(void);
bool has_stopped(void);
void note_main_thread_ended(void *unused);
void reset_server_in_child(void);

/* libraries.c: the loader's list of libraries. */
struct library {
    ElfW(Addr) base;
    const ElfW(Phdr) *segments;
    size_t segment_count;
    const char *path; /* empty for the program itself */
};
typedef bool library_test(const struct library *library, const void *argument);
bool is_named(const struct library *library, const void *stem);
bool holds(const struct library *library, const void *address);
bool any_library(library_test *test, const void *argument);
bool pin_libraries(library_test *test, const void *argument, void (*each)(const struct library *, void *handle));
unsigned long long library_changes(void);

/* pause.c: keeps fork and exit apart from the bridge's calls into UCX and the loader. */
bool begin_call(void);
void end_call(void);
void pause_calls(void);
void resume_calls(void);
void reset_calls_in_child(void);
void end_all_calls(void);
bool calls_have_ended(void);

/* guard.c: keeps the bridge's requests apart from the program's changes to what they read. */
bool begin_change(void);
void end_change(bool began);
bool begin_request(void);
void end_request(void);
void exempt_thread(pthread_t thread); /* 0 for none */
void reset_guard_in_child(void);

/* hooks.c and imports.c: make UCX call the guard. */
typedef void remove_fn(void *object);
int hook_named(const char *name);
void *wrapper_for(int hook, void *original);
void *_Atomic *find_import(const struct library *library, const char *name);
const char *needed_version(const struct library *library, const char *prefix);
void *target_of(const struct library *library, void *handle, void *_Atomic *place, const char *name);
bool make_writable(void *place);
bool redirect_imports(void);
void restore_redirections(void);
bool is_protected(void);

/* peers.c: the log of QPs' peers. */
void wrap_new_providers(void);

/* tree.c: UCX's tree. */
void prepare_tree(void);
remove_fn *remove_function_beside(const void *cleanup_function);
void ask_tree(char operation, const char *path, struct answer *answer);
