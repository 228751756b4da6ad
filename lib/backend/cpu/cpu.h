/* The CPU backend, and what tests and benchmarks may ask of it beyond the common interface. The thread that opened a
 * backend makes these calls, between steps.
 *
 * At one level of vector instructions, a row's results are the same bits whatever the batch, the chunks or the threads.
 */
#pragma once

#include "lib/backend/backend.h"

enum { CPU_MAX_HEAD_DIM = 512 };

typedef enum { CPU_LEVEL_PORTABLE, CPU_LEVEL_AVX2, CPU_LEVEL_AVX512, CPU_LEVEL_COUNT } cpu_level;

extern const backend_interface cpu_backend;

/* The highest that this processor runs. It runs the lower ones too. */
cpu_level cpu_best_level(void);
const char *cpu_level_name(cpu_level level);

size_t cpu_experts_scratch_bytes(const experts_shape *shape);

int32_t cpu_thread_count(const backend *self);
/* Uses this level, and this many threads however small a step is. Call `prepare` again before the next step. */
void cpu_force(backend *self, cpu_level level, int32_t threads);
