/* CRC-32C over bytes, and the arithmetic that combines the CRCs of adjacent ranges.
 *
 * This is C because each processor's instructions need a per-function target attribute, so that
 * one binary runs everywhere and picks its routine at run time. A `state` is the bare shift
 * register: the inversions before and after are the caller's. Polynomials are bit-reflected, with
 * x^0 in the top bit. The tables are filled once, by crc_init, and only read afterwards.
 */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "tsckpt needs a little-endian processor"
#endif

#define CRC_POLYNOMIAL 0x82f63b78u
#define CRC_ONE 0x80000000u
#define CRC_PERIOD 0x7fffffffu /* x^PERIOD = 1, so a shift can be undone by another shift */

typedef uint32_t (*crc_routine)(uint32_t state, const uint8_t *data, size_t size);
/* The same, while it copies `data` to `to` with non-temporal stores. The CRC is that of the copy. */
typedef uint32_t (*crc_copy_routine)(uint32_t state, uint8_t *to, const uint8_t *data, size_t size);

static inline uint64_t crc_load(const uint8_t *data) {
    uint64_t word;
    memcpy(&word, data, 8);
    return word;
}

/* ---- Arithmetic ---- */

static uint32_t crc_squares[31]; /* x^(2^i) */

static inline uint32_t crc_times_x(uint32_t a) { return (a >> 1) ^ (a & 1 ? CRC_POLYNOMIAL : 0); }

static uint32_t crc_multiply(uint32_t a, uint32_t b) {
    uint32_t product = 0;
    for (; a; a <<= 1, b = crc_times_x(b)) product ^= b & (0u - (a >> 31));
    return product;
}

static uint32_t crc_x_to_the(uint64_t exponent) {
    uint32_t power = CRC_ONE;
    exponent %= CRC_PERIOD;
    for (int i = 0; exponent; i++, exponent >>= 1)
        if (exponent & 1) power = crc_multiply(power, crc_squares[i]);
    return power;
}

/* Return the factor that advances a state over `size` zero bytes, or its inverse. */
static uint32_t crc_forward(uint64_t size) { return crc_x_to_the(size % CRC_PERIOD * 8); }
static uint32_t crc_backward(uint64_t size) { return crc_forward(CRC_PERIOD - size % CRC_PERIOD); }

/* Tables that multiply a state by one fixed factor in four lookups. */
typedef struct {
    uint32_t products[4][256];
} crc_shift;

static void crc_shift_init(crc_shift *shift, uint32_t factor) {
    for (int byte = 3; byte >= 0; byte--) {
        uint32_t *row = shift->products[byte];
        row[0] = 0;
        for (int bit = 128; bit; bit >>= 1, factor = crc_times_x(factor)) row[bit] = factor;
        for (int i = 1; i < 256; i++) row[i] = row[i & -i] ^ row[i & (i - 1)];
    }
}

static inline uint32_t crc_shifted(const crc_shift *shift, uint32_t state) {
    return shift->products[0][state & 255] ^ shift->products[1][state >> 8 & 255] ^
           shift->products[2][state >> 16 & 255] ^ shift->products[3][state >> 24];
}

/* ---- Any processor ---- */

static crc_shift crc_past_4, crc_past_8;

static uint32_t crc_portable(uint32_t state, const uint8_t *data, size_t size) {
    for (; size >= 8; data += 8, size -= 8) {
        uint64_t word = crc_load(data) ^ state;
        state = crc_shifted(&crc_past_8, (uint32_t)word) ^ crc_shifted(&crc_past_4, word >> 32);
    }
    for (; size; data++, size--)
        state = (state >> 8) ^ crc_past_4.products[3][(state ^ *data) & 255];
    return state;
}

/* ---- Processors with a CRC instruction ---- */

#if defined(__x86_64__)
#include <immintrin.h>
#define CRC_TARGET __attribute__((target("sse4.2")))
#define crc_word _mm_crc32_u64
#define crc_byte _mm_crc32_u8
static int crc_has_instruction(void) { return __builtin_cpu_supports("sse4.2"); }

#elif defined(__aarch64__) && (defined(__linux__) || defined(__APPLE__))
#ifdef __clang__
#define CRC_TARGET __attribute__((target("crc")))
#define crc_word __builtin_arm_crc32cd
#define crc_byte __builtin_arm_crc32cb
#else
#define CRC_TARGET __attribute__((target("+crc")))
#define crc_word __builtin_aarch64_crc32cx
#define crc_byte __builtin_aarch64_crc32cb
#endif
#ifdef __linux__
#include <sys/auxv.h>
static int crc_has_instruction(void) { return (getauxval(AT_HWCAP) & HWCAP_CRC32) != 0; }
#else
static int crc_has_instruction(void) { return 1; }
#endif
#endif

#define CRC_LONG_LANE 2048
#define CRC_SHORT_LANE 112
static crc_shift crc_past_long_lane, crc_past_short_lane;

#ifdef CRC_TARGET
/* The instruction takes three cycles but can start every cycle, so three lanes run side by side. */
CRC_TARGET static inline uint32_t crc_three_lanes(uint32_t state, const uint8_t *data, size_t lane,
                                                  const crc_shift *past_lane) {
    uint64_t a = state, b = 0, c = 0;
    for (size_t i = 0; i < lane; i += 8) {
        a = crc_word(a, crc_load(data + i));
        b = crc_word(b, crc_load(data + lane + i));
        c = crc_word(c, crc_load(data + 2 * lane + i));
    }
    return crc_shifted(past_lane, crc_shifted(past_lane, a) ^ b) ^ c;
}

CRC_TARGET static uint32_t crc_instruction(uint32_t state, const uint8_t *data, size_t size) {
    for (; size >= 3 * CRC_LONG_LANE; data += 3 * CRC_LONG_LANE, size -= 3 * CRC_LONG_LANE)
        state = crc_three_lanes(state, data, CRC_LONG_LANE, &crc_past_long_lane);
    for (; size >= 3 * CRC_SHORT_LANE; data += 3 * CRC_SHORT_LANE, size -= 3 * CRC_SHORT_LANE)
        state = crc_three_lanes(state, data, CRC_SHORT_LANE, &crc_past_short_lane);
    for (; size >= 8; data += 8, size -= 8) state = crc_word(state, crc_load(data));
    for (; size; data++, size--) state = crc_byte(state, *data);
    return state;
}
#endif

/* ---- x86-64 processors with carry-less multiplication ---- */

#if defined(__x86_64__)
/* A 128-bit lane is "folded" forward by n bytes by multiplying its halves by two powers of x. The
 * sum has the same effect on the CRC at the new position as the lane had at the old one. Row i
 * holds the two powers for n = 16 << i. */
static uint64_t crc_fold_factors[5][2];

/* Define two functions for vectors of `bits` bits: crc_fold_* folds a vector into a later one, and
 * crc_past_* returns the factors that fold over a distance of `vectors` vectors. */
#define CRC_VECTORS(bits, features, multiply, broadcast)                                           \
    __attribute__((target(features))) static inline __m##bits##i crc_fold_##bits(                  \
        __m##bits##i lanes, __m##bits##i factors, __m##bits##i next) {                             \
        return multiply(lanes, factors, 0x00) ^ multiply(lanes, factors, 0x11) ^ next;             \
    }                                                                                              \
                                                                                                   \
    __attribute__((target(features))) static inline __m##bits##i crc_past_##bits(int vectors) {    \
        const uint64_t *pair = crc_fold_factors[__builtin_ctz(vectors * bits / 128)];              \
        return broadcast(_mm_loadu_si128((const __m128i *)pair));                                  \
    }

#define CRC_PCLMUL "sse4.2,pclmul"
#define CRC_AVX2 "sse4.2,avx2,vpclmulqdq"
#define CRC_AVX512 "sse4.2,avx512f,vpclmulqdq"
CRC_VECTORS(128, CRC_PCLMUL, _mm_clmulepi64_si128, )
CRC_VECTORS(256, CRC_AVX2, _mm256_clmulepi64_epi128, _mm256_broadcastsi128_si256)
CRC_VECTORS(512, CRC_AVX512, _mm512_clmulepi64_epi128, _mm512_broadcast_i32x4)

#define CRC_FOLDING_ROUTINE(name, features, bits)                                                  \
    __attribute__((target(features))) static uint32_t name(uint32_t state, const uint8_t *data,    \
                                                           size_t size) {                          \
        typedef __m##bits##i vector;                                                               \
        const size_t width = sizeof(vector), head = -(uintptr_t)data % width;                      \
        if (size < head + 4 * width) return crc_instruction(state, data, size);                    \
        const vector by_one = crc_past_##bits(1), by_four = crc_past_##bits(4);                    \
        const vector *in = (const vector *)(data + head), *end = in + (size - head) / width;       \
        vector a = in[0] ^ (vector){crc_instruction(state, data, head)};                           \
        vector b = in[1], c = in[2], d = in[3];                                                    \
        for (in += 4; end - in >= 4; in += 4) {                                                    \
            a = crc_fold_##bits(a, by_four, in[0]);                                                \
            b = crc_fold_##bits(b, by_four, in[1]);                                                \
            c = crc_fold_##bits(c, by_four, in[2]);                                                \
            d = crc_fold_##bits(d, by_four, in[3]);                                                \
        }                                                                                          \
        a = crc_fold_##bits(crc_fold_##bits(crc_fold_##bits(a, by_one, b), by_one, c), by_one, d); \
        for (; in < end; in++) a = crc_fold_##bits(a, by_one, *in);                                \
        state = crc_instruction(0, (const uint8_t *)&a, width);                                    \
        return crc_instruction(state, (const uint8_t *)end, (size - head) % width);                \
    }

CRC_FOLDING_ROUTINE(crc_folding_256, CRC_AVX2, 256)
CRC_FOLDING_ROUTINE(crc_avx512, CRC_AVX512, 512)

/* A large copy waits for memory, so folding the vectors on their way through costs nothing. */
#define CRC_COPY_ROUTINE(name, features, bits)                                                     \
    __attribute__((target(features))) static uint32_t name(uint32_t state, uint8_t *to,            \
                                                           const uint8_t *data, size_t size) {     \
        typedef __m##bits##i vector;                                                               \
        const size_t step = 4 * sizeof(vector), head = -(uintptr_t)to % 64;                        \
        if (size < head + step) return crc_instruction(state, memcpy(to, data, size), size);       \
        const vector by_one = crc_past_##bits(1), by_four = crc_past_##bits(4);                    \
        vector sums[4] = {{0}}, start = {crc_instruction(state, memcpy(to, data, head), head)};    \
        for (to += head, data += head, size -= head; size >= step; size -= step)                   \
            for (int i = 0; i < 4; i++, to += sizeof(vector), data += sizeof(vector)) {            \
                vector next = _mm##bits##_loadu_si##bits((const vector *)data);                    \
                __asm__("" : "+v"(next)); /* so that it is loaded once, as `data` may change */    \
                _mm##bits##_stream_si##bits((vector *)to, next);                                   \
                sums[i] = crc_fold_##bits(sums[i], by_four, next ^ start);                         \
                start = (vector){0};                                                               \
            }                                                                                      \
        _mm_sfence();                                                                              \
        for (int i = 1; i < 4; i++) sums[0] = crc_fold_##bits(sums[0], by_one, sums[i]);           \
        state = crc_instruction(0, (const uint8_t *)sums, sizeof(vector));                         \
        return crc_instruction(state, memcpy(to, data, size), size);                               \
    }

CRC_COPY_ROUTINE(crc_copy_avx2, CRC_AVX2, 256)
CRC_COPY_ROUTINE(crc_copy_avx512, CRC_AVX512, 512)

/* Folding and the CRC instruction use different units of a core, so with narrower vectors it pays
 * to do both at once. A block is a range to fold, followed by three lanes for the instruction. */
#define CRC_MIXED_ITERS 64 /* loop iterations per block */
#define CRC_MIXED_WORDS 5 /* per lane and iteration; takes as long as folding four vectors */
#define CRC_MIXED_LANE (CRC_MIXED_ITERS * CRC_MIXED_WORDS * 8)
static crc_shift crc_past_mixed_lane;

#define CRC_MIXED_ROUTINE(name, features, bits, tail_routine)                                      \
    __attribute__((target(features))) static uint32_t name(uint32_t state, const uint8_t *data,    \
                                                           size_t size) {                          \
        typedef __m##bits##i vector;                                                               \
        const size_t folded = CRC_MIXED_ITERS * 4 * sizeof(vector);                                \
        const size_t block = folded + 3 * CRC_MIXED_LANE;                                          \
        const vector by_one = crc_past_##bits(1), by_four = crc_past_##bits(4);                    \
        for (; size >= block; data += block, size -= block) {                                      \
            const uint8_t *in = data, *words = data + folded;                                      \
            vector sums[4], next;                                                                  \
            uint64_t lanes[3] = {0, 0, 0};                                                         \
            for (int i = 0; i < 4; i++, in += sizeof next) memcpy(sums + i, in, sizeof next);      \
            sums[0] ^= (vector){state};                                                            \
            for (int iter = 1;; iter++) {                                                          \
                for (int word = 0; word < CRC_MIXED_WORDS; word++, words += 8)                     \
                    for (int i = 0; i < 3; i++)                                                    \
                        lanes[i] = crc_word(lanes[i], crc_load(words + i * CRC_MIXED_LANE));       \
                if (iter == CRC_MIXED_ITERS) break;                                                \
                for (int i = 0; i < 4; i++, in += sizeof next) {                                   \
                    memcpy(&next, in, sizeof next);                                                \
                    sums[i] = crc_fold_##bits(sums[i], by_four, next);                             \
                }                                                                                  \
            }                                                                                      \
            vector sum = sums[0];                                                                  \
            for (int i = 1; i < 4; i++) sum = crc_fold_##bits(sum, by_one, sums[i]);               \
            state = crc_instruction(0, (const uint8_t *)&sum, sizeof sum);                         \
            for (int i = 0; i < 3; i++)                                                            \
                state = crc_shifted(&crc_past_mixed_lane, state) ^ (uint32_t)lanes[i];             \
        }                                                                                          \
        return tail_routine(state, data, size);                                                    \
    }

CRC_MIXED_ROUTINE(crc_pclmul, CRC_PCLMUL, 128, crc_instruction)
CRC_MIXED_ROUTINE(crc_avx2, CRC_AVX2, 256, crc_folding_256)
#endif

/* ---- Run-time dispatch ---- */

typedef struct {
    const char *name;
    crc_routine routine;
    crc_copy_routine copy; /* or NULL */
} crc_choice;

#define CRC_MAX_CHOICES 5

/* Fill the tables, list the usable routines in `choices`, fastest last, and return their count. */
static int crc_init(crc_choice *choices) {
    int count = 0;
    crc_squares[0] = crc_times_x(CRC_ONE);
    for (int i = 1; i < 31; i++) crc_squares[i] = crc_multiply(crc_squares[i - 1], crc_squares[i - 1]);
    crc_shift_init(&crc_past_4, crc_forward(4));
    crc_shift_init(&crc_past_8, crc_forward(8));
    crc_shift_init(&crc_past_long_lane, crc_forward(CRC_LONG_LANE));
    crc_shift_init(&crc_past_short_lane, crc_forward(CRC_SHORT_LANE));

    choices[count++] = (crc_choice){"portable", crc_portable};
#ifdef CRC_TARGET
    if (crc_has_instruction()) choices[count++] = (crc_choice){"instruction", crc_instruction};
#endif
#if defined(__x86_64__)
    for (int i = 0; i < 5; i++) {
        crc_fold_factors[i][0] = crc_x_to_the((128 << i) + 31);
        crc_fold_factors[i][1] = crc_x_to_the((128 << i) - 33);
    }
    crc_shift_init(&crc_past_mixed_lane, crc_forward(CRC_MIXED_LANE));
    if (crc_has_instruction() && __builtin_cpu_supports("pclmul"))
        choices[count++] = (crc_choice){"pclmul", crc_pclmul};
    if (__builtin_cpu_supports("vpclmulqdq")) {
        if (__builtin_cpu_supports("avx2"))
            choices[count++] = (crc_choice){"avx2", crc_avx2, crc_copy_avx2};
        if (__builtin_cpu_supports("avx512f"))
            choices[count++] = (crc_choice){"avx512", crc_avx512, crc_copy_avx512};
    }
#endif
    return count;
}
