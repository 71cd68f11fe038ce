/* A SPANK plugin for Slurm that preloads qpwatch's bridge in every task where it can be loaded.
 * It never fails a task and prints nothing. docs/publishing.md says how to turn it on.
 *
 *     cc -shared -fPIC -o spank_qpwatch.so spank.c
 *
 * Its one optional argument in plugstack.conf is the path of the bridge. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/wait.h>
#include <unistd.h>

#define BRIDGE_NAME "libqpwatch_bridge.so"
#define PACKAGED_BRIDGE "/usr/lib/qpwatch/" BRIDGE_NAME
/* Without it, gcc's AddressSanitizer ends a program that has any library preloaded. */
#define ASAN_OPTION "verify_asan_link_order=0"
/* Linux starts no program with a longer variable. */
#define MAX_VARIABLE (128 * 1024)
#define TRIAL_TIMEOUT_MS 5000
#define LENGTH(array) (sizeof(array) / sizeof *(array))

/* All that is used of Slurm. The declarations are the same in every release below, and 0 is success. */
typedef struct spank_handle *spank_t;
int spank_remote(spank_t);
int spank_getenv(spank_t, const char *name, char *value, int size);
int spank_setenv(spank_t, const char *name, const char *value, int overwrite);
int spank_unsetenv(spank_t, const char *name);
long slurm_api_version(void) __attribute__((weak));

/* Add a release after comparing its slurm/spank.h with the declarations above. `api` is API_CURRENT in its META. */
static const struct {
    int api, year, month;
} releases[] = {
    {35, 20, 2}, {36, 20, 11}, {37, 21, 8}, {38, 22, 5}, {39, 23, 2}, {40, 23, 11},
    {41, 24, 5}, {42, 24, 11}, {43, 25, 5}, {44, 25, 11}, {45, 26, 5}, {46, 26, 11},
};

const char plugin_name[] = "qpwatch";
const char plugin_type[] = "spank";
const unsigned int spank_plugin_version = 1;
/* Slurm loads only a plugin that names its own release, and goes on without an optional one that does not. */
unsigned int plugin_version;

__attribute__((constructor)) static void name_the_running_release(void)
{
    long api = slurm_api_version ? slurm_api_version() >> 16 : 0;
    for (size_t i = 0; i < LENGTH(releases); i++)
        if (releases[i].api == api)
            plugin_version = releases[i].year << 16 | releases[i].month << 8;
}

static const char *bridge_path(int argc, char **argv)
{
    return argc > 0 ? argv[0] : PACKAGED_BRIDGE;
}

/* Takes the entries that end in `suffix` out of a value of LD_PRELOAD. The others stay as they were written. */
static bool remove_entries(char *list, const char *suffix)
{
    bool removed = false;
    size_t suffix_length = strlen(suffix);
    for (char *entry = list; *entry;) {
        size_t length = strcspn(entry, ": ");
        char *end = entry + length;
        char *next = *end ? end + 1 : end;
        if (length < suffix_length || memcmp(end - suffix_length, suffix, suffix_length) != 0) {
            entry = next;
            continue;
        }
        /* The last entry takes the separator before it along. */
        if (!*end && entry > list)
            entry--;
        memmove(entry, next, strlen(next) + 1);
        removed = true;
    }
    return removed;
}

/* Reads until the pipe closes or the buffer is full. False if the writer takes too long. */
static bool read_in_time(int pipe, char *text, size_t size)
{
    struct pollfd readable = {.fd = pipe, .events = POLLIN};
    size_t length = 0;
    ssize_t more = 1;
    while (more > 0 && length < size - 1) {
        if (poll(&readable, 1, TRIAL_TIMEOUT_MS) != 1)
            return false;
        more = read(pipe, text + length, size - 1 - length);
        length += more > 0 ? more : 0;
    }
    text[length] = '\0';
    return true;
}

/* Tries the bridge in a shell. That the file exists is not enough: it may be cut short, or need a newer libc than a
 * container has, and either would end every program of the task. */
static bool loads_silently(const char *bridge)
{
    char *preload, output[8];
    int ends[2];
    if (access(bridge, R_OK) != 0 || asprintf(&preload, "LD_PRELOAD=%s", bridge) < 0)
        return false;
    bool silent = false;
    if (pipe2(ends, O_CLOEXEC) == 0) {
        posix_spawn_file_actions_t actions;
        posix_spawn_file_actions_init(&actions);
        posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
        posix_spawn_file_actions_adddup2(&actions, ends[1], STDERR_FILENO);
        char *command[] = {"sh", "-c", "echo ok", NULL};
        char *environment[] = {preload, NULL};
        pid_t shell;
        bool started = posix_spawn(&shell, "/bin/sh", &actions, NULL, command, environment) == 0;
        posix_spawn_file_actions_destroy(&actions);
        close(ends[1]);
        if (started) {
            bool in_time = read_in_time(ends[0], output, sizeof output);
            silent = in_time && strcmp(output, "ok\n") == 0;
            kill(shell, SIGKILL);
            /* A shell that waits for a hung file system may never end. */
            waitpid(shell, NULL, in_time ? 0 : WNOHANG);
        }
        close(ends[0]);
    }
    free(preload);
    return silent;
}

/* The variable's value in the task, or "". It lasts until the next call. */
static char *task_variable(spank_t spank, const char *name)
{
    static char value[MAX_VARIABLE];
    if (spank_getenv(spank, name, value, sizeof value) != 0)
        value[0] = '\0';
    return value;
}

static void set_joined(spank_t spank, const char *name, const char *first, const char *second)
{
    char *value;
    if (asprintf(&value, "%s%s%s", first, *first && *second ? ":" : "", second) < 0)
        return;
    if (*value)
        spank_setenv(spank, name, value, true);
    else
        spank_unsetenv(spank, name);
    free(value);
}

static bool opts_out(spank_t spank)
{
    static const char *const yes[] = {"1", "y", "yes", "true", "on"};
    const char *value = task_variable(spank, "QPWATCH_DISABLE");
    for (size_t i = 0; i < LENGTH(yes); i++)
        if (strcasecmp(value, yes[i]) == 0)
            return true;
    return false;
}

/* srun, sbatch and salloc send their environment to other nodes, which may have neither the bridge nor this plugin.
 * So the entry is dropped here, and each node adds its own. */
int slurm_spank_init(spank_t spank, int argc, char **argv)
{
    const char *inherited = getenv("LD_PRELOAD");
    char *list = inherited && !spank_remote(spank) ? strdup(inherited) : NULL;
    if (list && remove_entries(list, bridge_path(argc, argv))) {
        if (*list)
            setenv("LD_PRELOAD", list, true);
        else
            unsetenv("LD_PRELOAD");
    }
    free(list);
    return 0;
}

/* Runs as the user just before the task does: inside its container, if an earlier plugin such as pyxis entered one. */
int slurm_spank_task_init(spank_t spank, int argc, char **argv)
{
    const char *bridge = bridge_path(argc, argv);
    bool opted_out = opts_out(spank);
    char *list = task_variable(spank, "LD_PRELOAD");
    if (remove_entries(list, opted_out ? BRIDGE_NAME : bridge))
        set_joined(spank, "LD_PRELOAD", list, "");
    bool has_own_bridge = strstr(list, BRIDGE_NAME) != NULL;
    if (opted_out || has_own_bridge || !loads_silently(bridge))
        return 0;

    /* Last, since sanitizers and allocators want to come first. */
    set_joined(spank, "LD_PRELOAD", list, bridge);
    /* First, since a later option overrides an earlier one. */
    const char *options = task_variable(spank, "ASAN_OPTIONS");
    if (!strstr(options, ASAN_OPTION))
        set_joined(spank, "ASAN_OPTIONS", ASAN_OPTION, options);
    return 0;
}
