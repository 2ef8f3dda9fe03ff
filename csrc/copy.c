#include "copy.h"

#include <unistd.h>

#define MOST_CACHED_BYTES (32 << 20) /* a larger cache is shared by many more cores */

static size_t cached_bytes = MOST_CACHED_BYTES;

/* Half, as a call's input takes about as much as its result. */
__attribute__((constructor)) static void read_cache_size(void) {
#ifdef _SC_LEVEL3_CACHE_SIZE
    long half = sysconf(_SC_LEVEL3_CACHE_SIZE) / 2;
    if (half > 0 && half < MOST_CACHED_BYTES) cached_bytes = (size_t)half;
#endif
}

int outgrows_cache(size_t result_bytes) { return result_bytes >= cached_bytes; }

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>

#define SMALLEST_BYPASS 4096
#define TRIAL_BYTES 16384
#define BYTES_BETWEEN_TRIALS (2 << 20)
#define VOTES 3
#define ZEN_5 0x1a
#define AHEAD_BYTES 4096 /* the processor's own prefetching stops at each page's end */

__attribute__((target("avx2"))) static inline void copy_line(char *to, const char *from) {
    __m256i low = _mm256_loadu_si256((const __m256i *)from), high = _mm256_loadu_si256((const __m256i *)(from + 32));
    _mm256_store_si256((__m256i *)to, low), _mm256_store_si256((__m256i *)(to + 32), high);
}

/* Copies the two halves side by side, as the processor then fetches more lines at a time. */
__attribute__((target("avx2"))) static void copy_vectors(char *to, const char *from, size_t length) {
    size_t head = -(uintptr_t)to % 64, half = (length - head) / 128 * 64;
    memcpy(to, from, 64);
    for (size_t at = head; at < head + half; at += 64) copy_line(to + at, from + at), copy_line(to + half + at, from + half + at);
    memcpy(to + length - 128, from + length - 128, 128);
}

/* `rep movsb` writes whole lines without fetching them first. But on AMD's processors before Zen 5 it is slow on another
 * core's lines, and takes ten times as long if the target lies a few bytes further into its page than the source.
 * Prefetch instructions also slow a long copy there. */
static int is_early_zen;

__attribute__((constructor)) static void read_processor(void) {
    unsigned signature, unused;
    __cpuid(1, signature, unused, unused, unused);
    unsigned family = (signature >> 8 & 0xf) + (signature >> 20 & 0xff);
    __builtin_cpu_init();
    is_early_zen = __builtin_cpu_is("amd") && family < ZEN_5 && __builtin_cpu_supports("avx2");
}

/* glibc's memcpy avoids `rep movsb` on AMD's processors, at some sizes or at all. */
void copy_long(char *to, const char *from, size_t length) {
    if (is_early_zen) copy_vectors(to, from, length);
#ifdef __SANITIZE_ADDRESS__
    else memcpy(to, from, length); /* it cannot see into assembly */
#else
    else __asm__ volatile("rep movsb" : "+D"(to), "+S"(from), "+c"(length)::"memory");
#endif
}

void copy_past_cache(char *to, const char *from, size_t length) {
    size_t head = -(uintptr_t)to % 64 < length ? -(uintptr_t)to % 64 : length;
    memcpy(to, from, head);
    to += head, from += head, length -= head;
    size_t whole = length & ~(size_t)63, ahead = is_early_zen ? 0 : AHEAD_BYTES;
    for (size_t line = 0; line < whole; line += 64) {
        if (ahead) __builtin_prefetch(from + line + ahead);
        __m128i parts[4]; /* loads go first, as one would wait for an earlier store at the same offset in another page */
        for (int i = 0; i < 4; i++) parts[i] = _mm_loadu_si128((const __m128i *)(from + line) + i);
        for (int i = 0; i < 4; i++) _mm_stream_si128((__m128i *)(to + line) + i, parts[i]);
    }
    memcpy(to + whole, from + whole, length - whole);
    _mm_sfence();
}

/* Copies the start of the message half one way and half the other, and gives how much that was. */
static size_t hold_trial(Copier *copier, char *to, const char *from, size_t length) {
    size_t half = (length / 2 < TRIAL_BYTES ? length / 2 : TRIAL_BYTES) & ~(size_t)63;
    int64_t start = now_ns();
    copy_cached(to, from, half);
    _mm_mfence();
    int64_t middle = now_ns();
    copy_past_cache(to + half, from + half, half);
    _mm_mfence();
    int bypass_won = 2 * (middle - start) > 3 * (now_ns() - middle);
    int votes = copier->bypass_votes + (bypass_won ? 1 : -1);
    copier->bypass_votes = votes < 0 ? 0 : votes > VOTES ? VOTES : votes;
    /* A split vote is settled at once. */
    copier->bytes_until_trial = copier->bypass_votes % VOTES ? 0 : BYTES_BETWEEN_TRIALS;
    return 2 * half;
}

void copy_out(Copier *copier, char *to, const char *from, size_t length) {
    if (length < SMALLEST_BYPASS) {
        copy_cached(to, from, length);
        return;
    }
    size_t done = 0;
    if ((copier->bytes_until_trial -= (int64_t)length) < 0) done = hold_trial(copier, to, from, length);
    if (2 * copier->bypass_votes > VOTES) copy_past_cache(to + done, from + done, length - done);
    else copy_cached(to + done, from + done, length - done);
}
#else
void copy_long(char *to, const char *from, size_t length) { memcpy(to, from, length); }
void copy_past_cache(char *to, const char *from, size_t length) { memcpy(to, from, length); }

void copy_out(Copier *copier, char *to, const char *from, size_t length) {
    (void)copier;
    memcpy(to, from, length);
}
#endif
