/* Vectors of REAL for GCC and Clang, as wide as the processor's, or at most 32 bytes if NARROW. */
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__) && !NARROW
#define VECTOR_BYTES 64
#elif defined(__AVX__)
#define VECTOR_BYTES 32
#else
#define VECTOR_BYTES 16
#endif
typedef REAL vector __attribute__((vector_size(VECTOR_BYTES), aligned(sizeof(REAL)), may_alias));
enum { LANES = VECTOR_BYTES / sizeof(REAL), LINE = 64 /* bytes, of the cache */ };

#define AT(pointer) (*(vector *)(pointer))
#define FOR(i, n) for (long i = 0; i < (n); i++)
#ifdef __clang__ /* Given a count, it unrolls before inlining has made `n` a constant. */
#define UNROLLED(i, n) _Pragma("clang loop unroll(full)") FOR(i, n)
#else
#define UNROLLED(i, n) _Pragma("GCC unroll 36") FOR(i, n)
#endif
#define INLINE static inline __attribute__((always_inline))
