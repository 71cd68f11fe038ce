/* The loader's list of libraries. */
#include "bridge.h"

#include <dlfcn.h>
#include <string.h>

/* Matches STEM.so.0, and STEM-1a2b3c.so.0 as wheels rename it. */
bool is_named(const struct library *library, const void *stem)
{
    const char *slash = strrchr(library->path, '/');
    const char *name = slash ? slash + 1 : library->path;
    size_t length = strlen(stem);
    return strncmp(name, stem, length) == 0 && (name[length] == '.' || name[length] == '-');
}

bool holds(const struct library *library, const void *address)
{
    for (size_t i = 0; i < library->segment_count; i++) {
        const ElfW(Phdr) *segment = &library->segments[i];
        ElfW(Addr) offset = (ElfW(Addr))address - library->base - segment->p_vaddr;
        if (segment->p_type == PT_LOAD && offset < segment->p_memsz)
            return true;
    }
    return false;
}

struct search {
    library_test *test;
    const void *argument;
    int first;  /* the position in the list at which to start */
    char *path; /* NULL, or PATH_MAX bytes for a copy of the match's path */
    int visited;
    struct library found;
};

static int visit(struct dl_phdr_info *info, size_t size, void *argument)
{
    (void)size;
    struct search *search = argument;
    struct library library = {info->dlpi_addr, info->dlpi_phdr, info->dlpi_phnum, info->dlpi_name};
    if (search->visited++ < search->first || !search->test(&library, search->argument))
        return 0;
    if (strlen(library.path) >= PATH_MAX)
        return 0;
    if (search->path)
        library.path = strcpy(search->path, library.path);
    search->found = library;
    return 1;
}

/* For the program's threads. During a fork it says no and does not wait: the caller may be one of its handlers. */
bool any_library(library_test *test, const void *argument)
{
    if (!begin_call())
        return false;
    bool found = dl_iterate_phdr(visit, &(struct search){.test = test, .argument = argument});
    end_call();
    return found;
}

static bool is_same(const struct library *library, const void *argument)
{
    const struct library *other = argument;
    return library->base == other->base && strcmp(library->path, other->path) == 0;
}

/* Calls `each` for every library that passes the test, once it is fully loaded and no dlclose can unload it.
 * Says whether that is all of them, which is not certain if one was being unloaded. */
bool pin_libraries(library_test *test, const void *argument, void (*each)(const struct library *, void *handle))
{
    char path[PATH_MAX];
    bool all = true;
    struct search search = {.test = test, .argument = argument, .path = path};
    while (dl_iterate_phdr(visit, &search)) {
        void *handle = dlopen(path[0] ? path : NULL, RTLD_LAZY | RTLD_NOLOAD | RTLD_NODELETE);
        struct search again = {.test = is_same, .argument = &search.found};
        if (handle && dl_iterate_phdr(visit, &again))
            each(&again.found, handle);
        else
            all = false;
        search.first = search.visited;
        search.visited = 0;
    }
    return all;
}

static int count_changes(struct dl_phdr_info *info, size_t size, void *count)
{
    (void)size;
    *(unsigned long long *)count = info->dlpi_adds + info->dlpi_subs;
    return 1;
}

/* A number that grows whenever a library is loaded or unloaded. */
unsigned long long library_changes(void)
{
    unsigned long long count = 0;
    dl_iterate_phdr(count_changes, &count);
    return count;
}
