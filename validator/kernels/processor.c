/* Which build of the kernels this processor can run. */
#include "vectors.h"

#ifdef __x86_64__
#include <cpuid.h>

EXPORT int32_t has_avx2(void) {
    unsigned eax, ebx, ecx, edx, needed = bit_OSXSAVE | bit_AVX | bit_F16C | bit_FMA | bit_POPCNT;
    if (!__get_cpuid(1, &eax, &ebx, &ecx, &edx) || (ecx & needed) != needed) return 0;
    __asm__ volatile("xgetbv" : "=a"(eax), "=d"(edx) : "c"(0));
    if ((eax & 6) != 6) return 0; /* the system does not save the wide registers */
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && ebx & bit_AVX2;
}
#else
EXPORT int32_t has_avx2(void) { return 0; }
#endif
