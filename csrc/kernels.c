#include "kernels.h"

#include <math.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__SANITIZE_ADDRESS__)
#define VECTORISED __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define VECTORISED
#endif
#ifdef __clang__
#define INDEPENDENT _Pragma("clang loop vectorize(assume_safety)")
#else
#define INDEPENDENT _Pragma("GCC ivdep")
#endif
#define INLINE static inline __attribute__((always_inline))
#define TILE 512

INLINE float as_float(uint32_t bits) { float f; memcpy(&f, &bits, 4); return f; }
INLINE uint32_t as_bits(float f) { uint32_t bits; memcpy(&bits, &f, 4); return bits; }
INLINE uint64_t as_long_bits(double f) { uint64_t bits; memcpy(&bits, &f, 8); return bits; }
/* A choice with no branch, so that the conversions vectorise. */
INLINE uint32_t pick(int condition, uint32_t yes, uint32_t no) {
    uint32_t mask = 0u - (uint32_t)condition;
    return (yes & mask) | (no & ~mask);
}

INLINE float from_bf16(uint16_t h) { return as_float((uint32_t)h << 16); }
INLINE uint16_t to_bf16(float f) {
    uint32_t bits = as_bits(f);
    return (uint16_t)pick(f != f, 0x7fc0, (bits + 0x7fff + ((bits >> 16) & 1)) >> 16);
}

INLINE float from_f16(uint16_t h) {
    uint32_t magnitude = h & 0x7fffu, sign = (uint32_t)(h & 0x8000u) << 16;
    uint32_t normal = (magnitude << 13) + pick(magnitude >= 0x7c00, 224u << 23, 112u << 23);
    uint32_t subnormal = as_bits((float)(int32_t)magnitude * 0x1p-24f);
    return as_float(sign | pick(magnitude < 0x400, subnormal, normal));
}
INLINE uint16_t to_f16(float f) {
    uint32_t magnitude = as_bits(f) & 0x7fffffffu, sign = (as_bits(f) >> 16) & 0x8000u;
    uint32_t normal = (magnitude - (112u << 23) + 0xfff + ((magnitude >> 13) & 1)) >> 13;
    /* Floats near one half are 2^-24 apart, so this addition does the rounding. */
    uint32_t subnormal = as_bits(as_float(magnitude) + 0.5f) - as_bits(0.5f);
    uint32_t finite = pick(magnitude < (113u << 23), subnormal, normal);
    uint32_t half = sign | pick(magnitude >= (143u << 23), 0x7c00, finite);
    return (uint16_t)pick(f != f, 0x7e00, half);
}

#define SAME(x) (x)
/* Which NaN an operation gives depends on the processor and on the order that the compiler chose. */
#define ONE_NAN(x) ((x) != (x) ? NAN : (x))
#define ADD(a, b) ((a) + (b))
#define TIMES(a, b) ((a) * (b))
#define WRAPPING_TIMES(a, b) (1u * (a) * (b)) /* never promoted to a signed int */
#define LESSER(a, b) (((a) < (b)) | ((a) != (a)) ? (a) : (b))
#define GREATER(a, b) (((a) > (b)) | ((a) != (a)) ? (a) : (b))
#define BIT_AND(a, b) ((a) & (b))
#define BIT_OR(a, b) ((a) | (b))
#define BIT_XOR(a, b) ((a) ^ (b))
#define AS_IS(Wide, x, j) (x)
#define TIMES_SCALE(Wide, x, j) ((x) * (Wide)scale[j])
#define OVER_DIVISOR(Wide, x, j) ((x) / (Wide)divisor)

/* Each gives a number whose top bit says that a stored value is an infinity or a NaN. */
#define UNWATCHED(x) 0u
#define WATCH_f16(x) (((uint32_t)(x) & 0x7c00u) + 0x7fff8400u)
#define WATCH_bf16(x) (((uint32_t)(x) & 0x7f80u) + 0x7fff8080u)
#define WATCH_f32(x) ((as_bits(x) & 0x7f800000u) + 0x00800000u)
#define WATCH_f64(x) (((uint32_t)(as_long_bits(x) >> 32) & 0x7ff00000u) + 0x00100000u)

_Atomic uint64_t sums_not_finite;

#define KERNEL(name, Stored, Wide, LOAD, STORE, FOLD, FIRST, LAST, WATCH)                        \
    VECTORISED static void name(char *dst, const char *const *src, const double *scale,          \
                                int sources, double divisor, size_t bytes) {                     \
        typedef Stored __attribute__((aligned(1), may_alias)) Item;                              \
        Item *out = (Item *)dst;                                                                 \
        const Item *a = (const Item *)src[0], *last = (const Item *)src[sources - 1];            \
        size_t count = bytes / sizeof(Stored);                                                   \
        uint32_t seen = 0;                                                                       \
        (void)scale, (void)divisor;                                                              \
        if (sources == 2) {                                                                      \
            INDEPENDENT for (size_t i = 0; i < count; i++) {                                     \
                Wide x = FIRST(Wide, LOAD(a[i]), 0), y = FIRST(Wide, LOAD(last[i]), 1);          \
                Stored result = STORE(LAST(Wide, (Wide)FOLD(x, y), 0));                          \
                out[i] = result, seen |= WATCH(result);                                          \
            }                                                                                    \
            count = 0;                                                                           \
        }                                                                                        \
        for (size_t start = 0; start < count; start += TILE) {                                   \
            size_t length = count - start < TILE ? count - start : TILE;                         \
            Wide total[TILE];                                                                    \
            for (size_t i = 0; i < length; i++) total[i] = FIRST(Wide, LOAD(a[start + i]), 0);   \
            for (int j = 1; j < sources; j++) {                                                  \
                const Item *b = (const Item *)src[j] + start;                                    \
                INDEPENDENT for (size_t i = 0; i < length; i++) {                                \
                    Wide x = total[i], y = FIRST(Wide, LOAD(b[i]), j);                           \
                    total[i] = (Wide)FOLD(x, y);                                                 \
                }                                                                                \
            }                                                                                    \
            for (size_t i = 0; i < length; i++) {                                                \
                Stored result = STORE(LAST(Wide, total[i], 0));                                  \
                out[start + i] = result, seen |= WATCH(result);                                  \
            }                                                                                    \
        }                                                                                        \
        if (seen >> 31) sums_not_finite++;                                                       \
    }

#define PLAIN(name, Type, FOLD) KERNEL(name, Type, Type, SAME, SAME, FOLD, AS_IS, AS_IS, UNWATCHED)
#define INTEGERS(bits)                                \
    PLAIN(sum_##bits, uint##bits##_t, ADD)            \
    PLAIN(prod_##bits, uint##bits##_t, WRAPPING_TIMES) \
    PLAIN(min_i##bits, int##bits##_t, LESSER)         \
    PLAIN(max_i##bits, int##bits##_t, GREATER)        \
    PLAIN(min_u##bits, uint##bits##_t, LESSER)        \
    PLAIN(max_u##bits, uint##bits##_t, GREATER)
#define FLOATS(name, Stored, Wide, LOAD, STORE)                                      \
    KERNEL(sum_##name, Stored, Wide, LOAD, STORE, ADD, AS_IS, AS_IS, WATCH_##name)   \
    KERNEL(prod_##name, Stored, Wide, LOAD, STORE, TIMES, AS_IS, AS_IS, UNWATCHED)   \
    KERNEL(min_##name, Stored, Wide, LOAD, STORE, LESSER, AS_IS, AS_IS, UNWATCHED)   \
    KERNEL(max_##name, Stored, Wide, LOAD, STORE, GREATER, AS_IS, AS_IS, UNWATCHED)  \
    KERNEL(scaled_##name, Stored, Wide, LOAD, STORE, ADD, TIMES_SCALE, OVER_DIVISOR, WATCH_##name)
#define COMPLEX_PRODUCT(name, Part)                                                             \
    static void name(char *dst, const char *const *src, const double *scale, int sources,       \
                     double divisor, size_t bytes) {                                            \
        (void)scale, (void)divisor;                                                             \
        for (size_t at = 0; at < bytes; at += 2 * sizeof(Part)) {                               \
            Part x[2], y[2];                                                                    \
            memcpy(x, src[0] + at, sizeof x);                                                   \
            for (int j = 1; j < sources; j++) {                                                 \
                memcpy(y, src[j] + at, sizeof y);                                               \
                /* volatile: some vectorisers fuse these, whatever -ffp-contract says */        \
                volatile Part rr = x[0] * y[0], ii = x[1] * y[1];                               \
                volatile Part ri = x[0] * y[1], ir = x[1] * y[0];                               \
                x[0] = rr - ii, x[1] = ri + ir;                                                 \
            }                                                                                   \
            x[0] = ONE_NAN(x[0]), x[1] = ONE_NAN(x[1]);                                         \
            memcpy(dst + at, x, sizeof x);                                                      \
        }                                                                                       \
    }

INTEGERS(8) INTEGERS(16) INTEGERS(32) INTEGERS(64)
PLAIN(and_bits, uint8_t, BIT_AND) PLAIN(or_bits, uint8_t, BIT_OR) PLAIN(xor_bits, uint8_t, BIT_XOR)
FLOATS(f16, uint16_t, float, from_f16, to_f16)
FLOATS(bf16, uint16_t, float, from_bf16, to_bf16)
FLOATS(f32, float, float, SAME, ONE_NAN)
FLOATS(f64, double, double, SAME, ONE_NAN)
COMPLEX_PRODUCT(prod_c64, float) COMPLEX_PRODUCT(prod_c128, double)

#define EXACT(name, RESULT)                                       \
    INLINE int64_t exact_##name(int64_t a, int64_t b) {           \
        int64_t c __attribute__((unused));                        \
        return a == TOO_LARGE || b == TOO_LARGE ? TOO_LARGE : (RESULT); \
    }                                                             \
    PLAIN(name##_integer, int64_t, exact_##name)
EXACT(sum, __builtin_add_overflow(a, b, &c) ? TOO_LARGE : c)
EXACT(prod, __builtin_mul_overflow(a, b, &c) ? TOO_LARGE : c)
EXACT(min, a < b ? a : b) EXACT(max, a > b ? a : b) EXACT(and, a & b) EXACT(or, a | b) EXACT(xor, a ^ b)

#define INTEGER_ROW(sign, bits) \
    {sum_##bits, prod_##bits, min_##sign##bits, max_##sign##bits, and_bits, or_bits, xor_bits, NULL}
#define FLOAT_ROW(name) {sum_##name, prod_##name, min_##name, max_##name, [SCALED] = scaled_##name}

static const Kernel KERNELS[ELEMENTS][FOLDS] = {
    {or_bits, and_bits, and_bits, or_bits, and_bits, or_bits, xor_bits, NULL},
    INTEGER_ROW(i, 8), INTEGER_ROW(i, 16), INTEGER_ROW(i, 32), INTEGER_ROW(i, 64),
    INTEGER_ROW(u, 8), INTEGER_ROW(u, 16), INTEGER_ROW(u, 32), INTEGER_ROW(u, 64),
    FLOAT_ROW(f16), FLOAT_ROW(bf16), FLOAT_ROW(f32), FLOAT_ROW(f64),
    {sum_f32, prod_c64, [SCALED] = scaled_f32},
    {sum_f64, prod_c128, [SCALED] = scaled_f64},
    {sum_integer, prod_integer, min_integer, max_integer, and_integer, or_integer, xor_integer, sum_integer},
};

Kernel find_kernel(int element, int fold) {
    if (element < 0 || element >= ELEMENTS || fold < 0 || fold >= FOLDS) return NULL;
    return KERNELS[element][fold];
}
