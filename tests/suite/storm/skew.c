/* Preloaded into a process, this moves its wall clock by SKEW seconds. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <time.h>

#ifdef __APPLE__
static int skewed(clockid_t clock, struct timespec *time) {
    int result = clock_gettime(clock, time);
#else
int clock_gettime(clockid_t clock, struct timespec *time) {
    static int (*real)(clockid_t, struct timespec *);
    if (!real) real = dlsym(RTLD_NEXT, "clock_gettime");
    int result = real(clock, time);
#endif
    if (result == 0 && clock == CLOCK_REALTIME) time->tv_sec += SKEW;
    return result;
}

#ifdef __APPLE__
__attribute__((used, section("__DATA,__interpose")))
static const void *interpose[] = { skewed, clock_gettime };
#endif
