/* Element-wise folds. groupcomm/values/kernels.py gives the same bits with NumPy. */
#pragma once
#include <stddef.h>
#include <stdint.h>

/* In the order of ELEMENTS and FOLDS in kernels.py. */
enum Element { BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, BF16, F32, F64, C64, C128, INTEGER, ELEMENTS };
enum Fold { SUM, PROD, MIN, MAX, AND, OR, XOR, SCALED, FOLDS };

/* An INTEGER is one of Python's, in 64 bits. This value marks one that does not fit, and spreads. */
#define TOO_LARGE INT64_MIN

/* dst = src[0] op src[1] op ..., or for SCALED the sum of scale[i] * src[i], over divisor.
 * dst may be one of the sources, and nothing need be aligned. */
typedef void (*Kernel)(char *dst, const char *const *src, const double *scale, int sources,
                       double divisor, size_t bytes);

/* Rises whenever a sum of floats has an infinity or a NaN. The kernels see that at no cost, whereas
 * a training step would have to read its whole gradient again. */
extern _Atomic uint64_t sums_not_finite;

/* NULL where the fold has no meaning for the element. */
Kernel find_kernel(int element, int fold);
