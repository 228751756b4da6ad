/* Prints the speed at which the threads of a lone CPU rank read memory: the limit of decoding one stream. It is the
 * best of several passes and ways of reading, over memory that the backend allocates and loads as it does weights. */
#include <math.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>

#include "lib/backend/cpu/cpu.h"
#include "lib/base/mem.h"

/* Far more than any cache holds. */
enum { PIECES = 256, PASSES = 2, MOST_STREAMS = 4 };

enum { PIECE_WORDS = BACKEND_PIECE_BYTES / sizeof(uint64_t) };

static status fill_with_ones(void *context, size_t index, void *buffer) {
    (void)context, (void)index;
    for (size_t i = 0; i < PIECE_WORDS; i++) {
        ((uint64_t *)buffer)[i] = 1;
    }
    return STATUS_OK;
}

#ifdef __x86_64__
#define WIDEST_LOADS __attribute__((target_clones("avx512f", "avx2", "default")))
#else
#define WIDEST_LOADS
#endif

/* Some processors keep more reads in flight when they follow several streams. */
WIDEST_LOADS static uint64_t sum_piece(const uint64_t *words, size_t streams) {
    size_t quarter = PIECE_WORDS / MOST_STREAMS;
    uint64_t sum = 0;
    if (streams == 1) {
#pragma omp simd reduction(+ : sum)
        for (size_t i = 0; i < PIECE_WORDS; i++) {
            sum += words[i];
        }
    } else {
#pragma omp simd reduction(+ : sum)
        for (size_t i = 0; i < quarter; i++) {
            sum += words[i] + words[quarter + i] + words[2 * quarter + i] + words[3 * quarter + i];
        }
    }
    return sum;
}

static status time_pass(double *best_seconds, const backend_piece *pieces, int32_t threads, size_t streams) {
    uint64_t sum = 0;
    double start = omp_get_wtime();
#pragma omp parallel for schedule(dynamic) num_threads(threads) reduction(+ : sum)
    for (size_t i = 0; i < PIECES; i++) {
        sum += sum_piece(pieces[i].to, streams);
    }
    double seconds = omp_get_wtime() - start;
    *best_seconds = MIN_OF(*best_seconds, seconds);
    bool read_all = sum == (size_t)PIECES * PIECE_WORDS;
    return read_all ? STATUS_OK : status_fail(STATUS_DEVICE, "the memory does not hold what was written");
}

static status measure(backend *device) {
    size_t bytes = (size_t)PIECES * BACKEND_PIECE_BYTES;
    void *memory;
    TRY(cpu_backend.allocate(device, &memory, bytes));
    backend_piece pieces[PIECES];
    for (size_t i = 0; i < PIECES; i++) {
        pieces[i] = (backend_piece){(char *)memory + i * BACKEND_PIECE_BYTES, BACKEND_PIECE_BYTES};
    }
    TRY(cpu_backend.load(device, pieces, PIECES, fill_with_ones, NULL));
    int32_t threads = cpu_thread_count(device);
    double seconds = INFINITY;
    for (int pass = 0; pass < PASSES; pass++) {
        TRY(time_pass(&seconds, pieces, threads, 1));
        TRY(time_pass(&seconds, pieces, threads, MOST_STREAMS));
    }
    printf("%.2f GB/s on %d threads\n", (double)bytes / seconds / 1e9, threads);
    return STATUS_OK;
}

int main(void) {
    backend *device = NULL;
    status result = cpu_backend.open(&device, &(backend_options){.tp_size = 1, .ranks_on_device = 1});
    if (!result) {
        result = measure(device);
        cpu_backend.close(device);
    }
    if (!result) {
        return EXIT_SUCCESS;
    }
    fprintf(stderr, "read_bandwidth: %s\n", result->message);
    status_free(result);
    return EXIT_FAILURE;
}
