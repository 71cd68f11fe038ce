/* The bridge's dealings with what else is in the process: the opt-out, sanitizers and container runtimes. */
#include "bridge.h"

#include <dlfcn.h>
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

/* Defined only in a program that was built with ThreadSanitizer or MemorySanitizer. */
extern void __tsan_init(void) __attribute__((weak));
extern void __msan_init(void) __attribute__((weak));

/* gcc's AddressSanitizer refuses to start behind any preloaded library, in case that one replaces malloc.
 * This one does not. ASAN_OPTIONS alone would not do, as job scripts overwrite it. */
EXPORTED const char *__asan_default_options(void)
{
    return "verify_asan_link_order=0";
}

static bool is_one_of(const char *word, const char *const *words, size_t count)
{
    for (size_t i = 0; word && i < count; i++)
        if (strcasecmp(word, words[i]) == 0)
            return true;
    return false;
}

/* A program that is not position-independent may hold only a stub for the function, which it then imports. */
static bool is_program_defining_create(const struct library *library, const void *create)
{
    return library->path[0] == '\0' && holds(library, create) && !find_import(library, "pthread_create");
}

static bool is_turned_on(const char *variable)
{
    static const char *const yes[] = {"1", "y", "yes", "true", "on"};
    return is_one_of(getenv(variable), yes, COUNT(yes));
}

bool wants_peers(void)
{
    return is_turned_on("QPWATCH_PEERS");
}

bool is_unwanted(void)
{
    if (is_turned_on("QPWATCH_DISABLE"))
        return true;
    /* These two would report the bridge's reads of UCX's counters as the program's errors. */
    if (__tsan_init || __msan_init)
        return true;
    /* A sanitizer that is linked statically would not be told of the bridge's thread, and could crash on it. */
    return any_library(is_program_defining_create, dlsym(RTLD_DEFAULT, "pthread_create"));
}

static bool names_the_bridge(const char *entry, size_t length)
{
    static const char name[] = "libqpwatch_bridge.so";
    size_t name_length = sizeof name - 1;
    return length >= name_length && memcmp(entry + length - name_length, name, name_length) == 0;
}

/* These runtimes pass LD_PRELOAD into an image that lacks the library, where every program would print an error.
 * The value is edited in place, because Go reads the environment from the initial stack. */
void stay_out_of_containers(void)
{
    static const char *const runtimes[] = {"apptainer", "singularity", "ch-run"};
    char *list = getenv("LD_PRELOAD");
    if (!list || !is_one_of(program_invocation_short_name, runtimes, COUNT(runtimes)))
        return;
    char *end = list;
    for (const char *entry = list; *entry;) {
        size_t length = strcspn(entry, ": ");
        const char *next = entry + length + (entry[length] != '\0');
        if (length && !names_the_bridge(entry, length)) {
            if (end != list)
                *end++ = ':';
            memmove(end, entry, length);
            end += length;
        }
        entry = next;
    }
    memset(end, '\0', strlen(end));
}
