/* Points each library's imports of the hooked functions at their wrappers, by writing to its global offset table.
 *
 * Defining functions of the same names here would not work with two copies of UCX in a process, since a wrapper
 * could not tell which copy its caller meant. The table has the loader's own answer to that. */
#include "bridge.h"

#include <dlfcn.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__x86_64__)
#define IS_IMPORT(type) ((type) == R_X86_64_JUMP_SLOT || (type) == R_X86_64_GLOB_DAT)
#elif defined(__aarch64__)
#define IS_IMPORT(type) ((type) == R_AARCH64_JUMP_SLOT || (type) == R_AARCH64_GLOB_DAT)
#else
#define IS_IMPORT(type) false
#endif

/* One copy of UCX with all its modules has about 20. */
enum { MAX_SLOTS = 256 };

static struct slot {
    void *_Atomic *place;
    void *original;
    void *wrapper;
} slots[MAX_SLOTS];
static size_t slot_count;
static bool missed_one;

/* What a library's dynamic section says. */
struct tables {
    const ElfW(Dyn) *entries;
    const char *strings;
    const ElfW(Sym) *symbols;
    const ElfW(Verneed) *needs;
    struct {
        const ElfW(Rela) *first;
        size_t count;
    } relocations[2];
};

static struct tables tables_of(const struct library *library)
{
    struct tables tables = {0};
    for (size_t i = 0; i < library->segment_count; i++)
        if (library->segments[i].p_type == PT_DYNAMIC)
            tables.entries = (const ElfW(Dyn) *)(library->base + library->segments[i].p_vaddr);
    for (const ElfW(Dyn) *entry = tables.entries; entry && entry->d_tag != DT_NULL; entry++) {
        /* The loader has added the base, unless the section is read-only. */
        ElfW(Addr) value = entry->d_un.d_ptr;
        const void *address = (const void *)(value < library->base ? library->base + value : value);
        switch (entry->d_tag) {
        case DT_STRTAB: tables.strings = address; break;
        case DT_SYMTAB: tables.symbols = address; break;
        case DT_VERNEED: tables.needs = address; break;
        case DT_JMPREL: tables.relocations[0].first = address; break;
        case DT_PLTRELSZ: tables.relocations[0].count = value / sizeof(ElfW(Rela)); break;
        case DT_RELA: tables.relocations[1].first = address; break;
        case DT_RELASZ: tables.relocations[1].count = value / sizeof(ElfW(Rela)); break;
        }
    }
    return tables;
}

/* Spares a search through the relocations of libraries that have nothing to do with UCX, which can be huge. */
static bool links_to_ucx(const struct tables *tables)
{
    for (const ElfW(Dyn) *entry = tables->entries; tables->strings && entry->d_tag != DT_NULL; entry++)
        if (entry->d_tag == DT_NEEDED && strstr(tables->strings + entry->d_un.d_val, "libuc"))
            return true;
    return false;
}

struct import {
    void *_Atomic *place;
    const char *name;
    int hook; /* -1 if it is not hooked */
};

/* Finds the library's next import. `position` starts at 0. */
static bool next_import(const struct library *library, const struct tables *tables, size_t *position,
                        struct import *import)
{
    size_t in_first = tables->relocations[0].count;
    while (*position < in_first + tables->relocations[1].count) {
        size_t at = (*position)++;
        const ElfW(Rela) *relocation =
            at < in_first ? &tables->relocations[0].first[at] : &tables->relocations[1].first[at - in_first];
        if (!IS_IMPORT(ELF64_R_TYPE(relocation->r_info)))
            continue;
        import->place = (void *_Atomic *)(library->base + relocation->r_offset);
        import->name = tables->strings + tables->symbols[ELF64_R_SYM(relocation->r_info)].st_name;
        import->hook = hook_named(import->name);
        return true;
    }
    return false;
}

/* Its place in the global offset table, or NULL. */
void *_Atomic *find_import(const struct library *library, const char *name)
{
    struct tables tables = tables_of(library);
    struct import import;
    for (size_t position = 0; next_import(library, &tables, &position, &import);)
        if (strcmp(import.name, name) == 0)
            return import.place;
    return NULL;
}

static const void *linked(const void *from, size_t distance)
{
    return distance ? (const char *)from + distance : NULL;
}

/* What follows `prefix` in the name of a symbol version that the library needs, or NULL. */
const char *needed_version(const struct library *library, const char *prefix)
{
    struct tables tables = tables_of(library);
    for (const ElfW(Verneed) *file = tables.needs; file; file = linked(file, file->vn_next))
        for (const ElfW(Vernaux) *need = linked(file, file->vn_aux); need; need = linked(need, need->vna_next))
            if (strncmp(tables.strings + need->vna_name, prefix, strlen(prefix)) == 0)
                return tables.strings + need->vna_name + strlen(prefix);
    return NULL;
}

static bool imports_a_hook(const struct library *library, const void *unused)
{
    (void)unused;
    struct tables tables = tables_of(library);
    if (!links_to_ucx(&tables))
        return false;
    struct import import;
    for (size_t position = 0; next_import(library, &tables, &position, &import);)
        if (import.hook >= 0)
            return true;
    return false;
}

/* The function that a call through this import reaches, or NULL if that is not certain. */
void *target_of(const struct library *library, void *handle, void *_Atomic *place, const char *name)
{
    void *bound = *place;
    if (!holds(library, bound))
        return bound;
    /* Either it is the library's own function, or the loader will bind it at the first call. */
    void *local = dlsym(handle, name);
    if (bound == local)
        return bound;
    void *global = dlsym(RTLD_DEFAULT, name);
    /* A program that is not position-independent can export its own stub, which calls through this import. */
    bool is_stub = library->path[0] == '\0' && holds(library, global);
    return is_stub || (global && global != local) ? NULL : local;
}

/* The page stays writable: UCX's memory hooks write to these tables too, and count on that. */
bool make_writable(void *place)
{
    uintptr_t page_size = getpagesize();
    return mprotect((void *)((uintptr_t)place & ~(page_size - 1)), page_size, PROT_READ | PROT_WRITE) == 0;
}

static bool redirect(const struct library *library, void *handle, const struct import *import)
{
    for (size_t i = 0; i < slot_count; i++)
        if (slots[i].place == import->place)
            return true;
    void *original = target_of(library, handle, import->place, import->name);
    void *wrapper = original ? wrapper_for(import->hook, original) : NULL;
    if (!wrapper || slot_count == MAX_SLOTS || !make_writable((void *)import->place))
        return false;
    slots[slot_count++] = (struct slot){import->place, original, wrapper};
    *import->place = wrapper;
    return true;
}

static void redirect_library(const struct library *library, void *handle)
{
    struct tables tables = tables_of(library);
    struct import import;
    for (size_t position = 0; next_import(library, &tables, &position, &import);)
        if (import.hook >= 0 && !redirect(library, handle, &import))
            missed_one = true;
}

/* Says whether it has seen every library. */
bool redirect_imports(void)
{
    missed_one = false;
    return pin_libraries(imports_a_hook, NULL, redirect_library);
}

/* A first call that the loader was binding at the moment of a redirection has undone it. */
void restore_redirections(void)
{
    for (size_t i = 0; i < slot_count; i++)
        if (*slots[i].place == slots[i].original)
            *slots[i].place = slots[i].wrapper;
}

bool is_protected(void)
{
    return slot_count > 0 && !missed_one;
}
