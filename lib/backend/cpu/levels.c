#include "lib/backend/cpu/kernels.h"

cpu_level cpu_best_level(void) {
#ifdef __x86_64__
    /* Every processor with AVX2 and FMA has F16C too, which not every compiler can ask for. */
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        return __builtin_cpu_supports("avx512f") ? CPU_LEVEL_AVX512 : CPU_LEVEL_AVX2;
    }
#endif
    return CPU_LEVEL_PORTABLE;
}

const char *cpu_level_name(cpu_level level) {
    static const char *const NAMES[CPU_LEVEL_COUNT] = {"portable", "AVX2", "AVX-512"};
    return NAMES[level];
}

const cpu_kernels *cpu_kernels_for(cpu_level level) {
    static const cpu_kernels *const KERNELS[CPU_LEVEL_COUNT] = {
        &cpu_kernels_portable,
#ifdef __x86_64__
        &cpu_kernels_avx2,
        &cpu_kernels_avx512,
#endif
    };
    return KERNELS[level];
}
