/* Rounds float32 to bfloat16, to the nearest even.
 *
 * This is C so that the same loop can also be compiled for AVX2, which is chosen at run time.
 */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

/* The result for a NaN is not defined, which keeps this loop free of branches. */
static inline __attribute__((always_inline)) int round_loop(
    const uint8_t *source, uint8_t *out, size_t count
) {
    uint32_t carries = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t bits;
        memcpy(&bits, source + 4 * i, 4);
        /* The top bit gets set by 0x7f7f8000, which rounds to infinity, and by all above it. */
        carries |= (bits & 0x7fffffffu) + 0x00808000u;
        uint16_t rounded = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
        memcpy(out + 2 * i, &rounded, 2);
    }
    return !(carries >> 31);
}

#if defined(__x86_64__)
__attribute__((target("avx2"))) static int round_with_avx2(
    const uint8_t *source, uint8_t *out, size_t count
) {
    return round_loop(source, out, count);
}
#endif

/* Round `count` values into `out`, and return whether all of the results are finite. */
static int bfloat16_round(const uint8_t *source, uint8_t *out, size_t count) {
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2")) return round_with_avx2(source, out, count);
#endif
    return round_loop(source, out, count);
}
