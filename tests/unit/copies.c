/* Checks the copies of every kind of processor on this one, and prints how many it has checked. */
#include "copy.c"

#include <stdio.h>
#include <stdlib.h>

#define MARGIN 256

static _Alignas(64) char source[8192], target[8192], expected[8192];
static long checked;

static void check(void (*copy)(char *, const char *, size_t), size_t shortest) {
    for (size_t length = shortest; length <= shortest + 256; length++)
        for (size_t to = MARGIN; to < MARGIN + 64; to++, checked++) {
            const char *from = source + rand() % 64;
            memset(target, 0, sizeof target), memset(expected, 0, sizeof expected);
            copy(target + to, from, length), memcpy(expected + to, from, length);
            if (memcmp(target, expected, sizeof target)) printf("wrong: %zu bytes to offset %zu\n", length, to % 64), exit(1);
        }
}

static void check_both(void) { check(copy_long, LONG_COPY_BYTES), check(copy_past_cache, 0); }

int main(void) {
    for (size_t i = 0; i < sizeof source; i++) source[i] = (char)(1 + rand() % 255);
    check_both();
#ifdef __x86_64__
    is_early_zen = !is_early_zen && __builtin_cpu_supports("avx2");
    check_both();
#endif
    printf("%ld\n", checked);
}
