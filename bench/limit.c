/* The least that saving or loading one array with a checksum can do: the I/O and the CRC. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <unistd.h>

#include "crc32c.h"

#define MAX_THREADS 64

typedef struct {
    int descriptor, writes;
    uint8_t *data;
    size_t size, segment, step;
    crc_routine routine;
    atomic_size_t next;
    atomic_uint crcs, failed;
} loop;

static void *work(void *argument) {
    loop *all = argument;
    for (size_t start; (start = atomic_fetch_add(&all->next, all->segment)) < all->size;)
        for (size_t at = start; at < start + all->segment; at += all->step) {
            uint8_t *data = all->data + at;
            ssize_t count = all->writes ? 0 : pread(all->descriptor, data, all->step, at);
            all->crcs ^= all->routine(0, data, all->step);
            if (all->writes) count = pwrite(all->descriptor, data, all->step, at);
            all->failed |= count != (ssize_t)all->step;
        }
    return NULL;
}

/* `size` is a multiple of `segment`, which one thread takes, and that of `step`. Gives 0 or -1. */
int move(int descriptor, int writes, uint8_t *data, size_t size, int threads, size_t segment,
         size_t step) {
    static crc_choice choices[CRC_MAX_CHOICES];
    static int count;
    loop all = {descriptor, writes, data, size, segment, step};
    pthread_t helpers[MAX_THREADS];
    if (!count) count = crc_init(choices);
    all.routine = choices[count - 1].routine;
    if (threads > MAX_THREADS) return -1;
    if (writes) fallocate(descriptor, 0, 0, size);
    for (int i = 1; i < threads; i++) pthread_create(helpers + i, NULL, work, &all);
    work(&all);
    for (int i = 1; i < threads; i++) pthread_join(helpers[i], NULL);
    return all.failed ? -1 : 0;
}
