/* Three programs in one file: a stand-in for libibverbs, one for a provider, and a program that loads that privately.
 * The arguments are those of a real ibv_cmd_modify_qp_ex only with -DIS_KNOWN. */
#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>

int ibv_cmd_modify_qp_ex(void *qp, void *attributes, int mask, long a, long b, long c, long d);

#if defined(LIBRARY)

int ibv_cmd_modify_qp_ex(void *qp, void *attributes, int mask, long a, long b, long c, long d)
{
    printf("%d %d %d %ld %ld %ld %ld\n", qp != NULL, attributes != NULL, mask, a, b, c, d);
    return 0;
}

#elif defined(PROVIDER)

/* Gives the function that its call reaches. */
void *connect_qp(void)
{
#ifdef IS_KNOWN
    static void *device[16], *context[1] = {device}, *qp[8] = {context}, *attributes[32];
#else
    void *qp = (void *)8, *attributes = (void *)8;
#endif
    printf("result %d\n", ibv_cmd_modify_qp_ex(qp, attributes, -1, 4, 5, 6, 7));
    return ibv_cmd_modify_qp_ex;
}

#else

static void *do_nothing(void *unused) { return unused; }

/* Its status is the number of providers whose calls are wrapped. */
int main(int count, char **providers)
{
    int wrapped = 0;
    for (int i = 1; i < count; i++) {
        void *provider = dlopen(providers[i], RTLD_LAZY | RTLD_LOCAL);
        pthread_t thread;
        pthread_create(&thread, NULL, do_nothing, NULL);
        pthread_join(thread, NULL);
        void *(*connect_qp)(void) = dlsym(provider, "connect_qp");
        wrapped += connect_qp() != dlsym(provider, "ibv_cmd_modify_qp_ex");
        dlclose(provider);
    }
    return wrapped;
}

#endif
