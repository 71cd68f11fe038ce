/* A SPANK plugin that enters a container when and how pyxis does: in slurm_spank_task_init, as the user.
 *
 * IMAGE names the container's root. IMAGE_PRELOAD stands for an LD_PRELOAD of the image's own, which replaces the
 * job's, and IMAGE_MOUNT for a directory of the node's that enroot's mounts.d binds into it. */
#define _GNU_SOURCE
#include <limits.h>
#include <sched.h>
#include <slurm/spank.h>
#include <stdio.h>
#include <sys/mount.h>
#include <unistd.h>

SPANK_PLUGIN(container, 1)

int slurm_spank_task_init(spank_t spank, int argc, char **argv) {
    char image[256], value[256], target[PATH_MAX];
    if (spank_getenv(spank, "IMAGE", image, sizeof image) != ESPANK_SUCCESS) return 0;
    if (unshare(CLONE_NEWUSER | CLONE_NEWNS)) return -1;
    if (spank_getenv(spank, "IMAGE_PRELOAD", value, sizeof value) == ESPANK_SUCCESS) spank_setenv(spank, "LD_PRELOAD", value, 1);
    if (spank_getenv(spank, "IMAGE_MOUNT", value, sizeof value) == ESPANK_SUCCESS) {
        snprintf(target, sizeof target, "%s%s", image, value);
        if (mount(value, target, NULL, MS_BIND, NULL)) return -1;
    }
    return chroot(image) || chdir("/") ? -1 : 0;
}
