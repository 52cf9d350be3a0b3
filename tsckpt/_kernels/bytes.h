/* Alternatives to memcpy for large copies.
 *
 * AMD's Zen 3 and Zen 4 run `rep movsb`, which memcpy and the kernel's `read` both use, at half
 * speed or less if the target lies 1 to 31 bytes further into its page than the source. A large
 * NumPy array starts 16 bytes into a page, so reading a file into one would hit exactly this case.
 */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>
#include <emmintrin.h>

/* Return whether this is one of the AMD processors described above. */
static inline int cpu_has_slow_movsb(void) {
    unsigned a, b, c, d;
    const unsigned fast_short_rep_movsb = 1u << 4; /* came with Zen 3 */
    return __builtin_cpu_is("amd") && __get_cpuid_count(7, 0, &a, &b, &c, &d) &&
           (d & fast_short_rep_movsb);
}

/* Copy with non-temporal stores, which avoid fetching the target's old bytes into the cache. This
 * pays only for more data than the cache holds. */
static inline void copy_non_temporal(uint8_t *to, const uint8_t *source, size_t size) {
    size_t head = -(uintptr_t)to % 64 < size ? -(uintptr_t)to % 64 : size;
    memcpy(to, source, head);
    for (to += head, source += head, size -= head; size >= 64; size -= 64)
        for (int i = 0; i < 4; i++, to += 16, source += 16)
            _mm_stream_si128((__m128i *)to, _mm_loadu_si128((const __m128i *)source));
    _mm_sfence();
    memcpy(to, source, size);
}
#else
static inline int cpu_has_slow_movsb(void) { return 0; }
#define copy_non_temporal memcpy
#endif

/* Return whether `to` is 1 to 31 bytes further into its page than `source`, which is an address or
 * a file offset. */
static inline int hits_slow_movsb(const uint8_t *to, uintptr_t source) {
    return ((uintptr_t)to - source - 1) % 4096 < 31;
}

/* Copy one cache line at a time, so that the compiler does not use `rep movsb`. */
static inline void copy_by_cache_lines(uint8_t *to, const uint8_t *source, size_t size) {
    for (; size >= 64; to += 64, source += 64, size -= 64) memcpy(to, source, 64);
    memcpy(to, source, size);
}
