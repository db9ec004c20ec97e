// All the inline PTX, for sm_80 and later. The tests swap this one file for a host version.
//
// The rule for dependent launch: every kernel calls wait_for_predecessor() before it touches global memory, and
// nothing is declared restrict. Only weights, which no kernel of a step writes, take the non-coherent path, through
// load_weights(); before the wait they may only be prefetched, or copied by load_weights_bulk().
// `workbench audit` checks the machine code.
#pragma once

#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)
#define INLINE __device__ __forceinline__

using u8 = unsigned char;
using u16 = unsigned short;  // also the bits of an f16 or a bf16
using u32 = unsigned int;    // also a pair of them, the first in the low half
using i64 = long long;

INLINE u8* shared_memory() {
    extern __shared__ uint4 dynamic_shared[];
    return (u8*)dynamic_shared;
}

// Once the kernel before has ended, let the one after begin its launch. So at most one is ever waiting.
INLINE void wait_for_predecessor() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

INLINE void prefetch_weights(const void* at) { asm volatile("prefetch.global.L2 [%0];" ::"l"(at)); }

// A weight is read once, so it should not push the activations out of L1.
INLINE u32 load_weights(const u32* at) {
    u32 word;
    asm volatile("ld.global.nc.L1::no_allocate.u32 %0, [%1];" : "=r"(word) : "l"(at));
    return word;
}

INLINE uint4 load_weights(const uint4* at) {
    uint4 v;
    asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(at));
    return v;
}

// A coherent load of data that is read once.
INLINE uint4 load_streaming(const uint4* source) {
    uint4 v;
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w) : "l"(source) : "memory");
    return v;
}

// Start copying 16 bytes from global to shared memory; if not `valid`, zeros.
INLINE void copy_async(void* to, const void* from, bool valid) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 ::"r"((u32)__cvta_generic_to_shared(to)), "l"(from), "r"(valid ? 16 : 0) : "memory");
}

INLINE void copy_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Wait until at most PENDING of this thread's committed groups are still on their way.
template <int PENDING>
INLINE void copy_wait() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

// Four 8 x 8 matrices. Lane 8m + r names row r of matrix m; lane 4g + t gets elements 2t and 2t + 1 of row g of each.
template <bool TRANSPOSED>
INLINE void load_matrices(u32 (&m)[4], const u16* row) {
    const u32 at = (u32)__cvta_generic_to_shared(row);
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(at) : "memory");
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3]) : "r"(at) : "memory");
}

// An 8 x 8 matrix of which lane 4g + t holds elements 2t and 2t + 1 of row g.
INLINE u32 transpose_matrix(u32 pair) {
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
    return pair;
}

// c (16 x 8) += a (16 x 16) b (16 x 8), across a warp. Lane 4g + t holds the pairs that start at:
//   a: [g][2t], [g + 8][2t], [g][2t + 8], [g + 8][2t + 8]     b: [2t][g], [2t + 8][g]     c: [g][2t], [g + 8][2t]
template <bool BRAIN = false>
INLINE void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#define MMA(TYPE)                                                                                  \
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 "                    \
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                 \
                 : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                  \
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
    if constexpr (BRAIN) MMA("bf16");
    else MMA("f16");
}

template <bool BRAIN = false>
INLINE u32 pack(float low, float high) {
    u32 pair;
    if constexpr (BRAIN) asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

INLINE float half_to_float(u16 half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half));
    return value;
}

INLINE u32 subtract_pairs(u32 a, u32 b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
}

INLINE u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}

// (bits & mask) | rest in one instruction; given two constants, the compiler would use two.
INLINE u32 mask_into(u32 bits, u32 mask, u32 rest) {
    asm("lop3.b32 %0, %0, %1, %2, 0xEA;" : "+r"(bits) : "r"(mask), "r"(rest));
    return bits;
}

INLINE float fast_exp2(float x) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}

INLINE float from_lane_xor(float value, int mask) { return __shfl_xor_sync(0xFFFFFFFF, value, mask); }
