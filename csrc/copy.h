/* Copies into shared memory, by whichever way is faster where the tasks happen to run.
 *
 * Between cores that share a cache, ordinary stores win. Between chiplets or sockets each line must
 * first be taken back from the reader's cache, and stores that bypass the cache are several times
 * faster. A scheduler or a hypervisor can move tasks at any time, so the two are timed now and then.
 */
#pragma once
#include <stddef.h>
#include <stdint.h>
#include <string.h>
#include <time.h>

typedef struct {
    int bypass_votes;
    int64_t bytes_until_trial;
} Copier;

#define LONG_COPY_BYTES 2048 /* below this, `rep movsb` takes too long to start */

/* For at least LONG_COPY_BYTES. */
void copy_long(char *to, const char *from, size_t length);

static inline void copy_cached(char *to, const char *from, size_t length) {
    if (length < LONG_COPY_BYTES) memcpy(to, from, length);
    else copy_long(to, from, length);
}

/* Whether a result of this size would only flush the cache. */
int outgrows_cache(size_t result_bytes);
void copy_past_cache(char *to, const char *from, size_t length);
void copy_out(Copier *copier, char *to, const char *from, size_t length);

static inline int64_t now_ns(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}
