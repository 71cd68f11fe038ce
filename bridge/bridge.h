/* The preloaded bridge: serves the tree that every UCX keeps in memory, on a Unix socket.
 *
 * Protocol, version 1. The socket is abstract, and named "qpwatch.1/PIDNS/PID", where PIDNS is
 * the target of /proc/self/ns/pid. A request is one of the letters below, a path that starts
 * with a slash, and a NUL, all in one write. The answer is a `struct head`, then `length`
 * bytes. In a listing, each name ends with a NUL. */
#pragma once
#define _GNU_SOURCE
#include <features.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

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
__asm__(".symver pthread_key_create, pthread_key_create@" FIRST_VERSION);
__asm__(".symver pthread_setspecific, pthread_setspecific@" FIRST_VERSION);
#endif

enum { LIST = 'L', READ = 'R', LINK = 'K' };

struct head {
    uint32_t error; /* an errno, or 0 */
    uint32_t length;
};

struct answer {
    struct head head;
    char *bytes;
    size_t room;
};

/* serve.c */
void *serve(void *unused);
void outlive_no_thread(void *unused);
void forget_parents_bridge(void);

/* tree.c */
bool ucs_mapped(void);
bool is_in_ucs(const void *code);
bool fuse_module_mapped(void);
void ask_tree(char operation, const char *path, struct answer *answer);
void hold_tree(void);
void release_tree(void);
void release_tree_in_child(void);
void close_tree(void);
