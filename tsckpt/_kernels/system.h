/* The system calls that the kernels make. */
#include <errno.h>
#include <stddef.h>
#include <stdint.h>
#include <time.h>

#ifdef _WIN32
/* On Windows `descriptor()` returns None for every file, so these two are never called. */
#define system_read(descriptor, to, size, offset) (errno = EINVAL, -1)
#define system_write(descriptor, data, size, offset) (errno = EINVAL, -1)
static inline double system_seconds(void) { return (double)clock() / CLOCKS_PER_SEC; }

#else
#include <unistd.h>
#define system_read pread
#define system_write pwrite
static inline double system_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}
#endif

#ifdef __linux__
#include <sys/mman.h>
/* This is only a hint, for the whole huge pages within the range. */
static inline void advise_huge_pages(size_t address, size_t size) {
    const size_t huge = 2 << 20, start = address + -address % huge, stop = address + size;
    if (start + huge <= stop) madvise((void *)start, (stop - start) / huge * huge, MADV_HUGEPAGE);
}
#else
#define advise_huge_pages(address, size) ((void)0)
#endif
