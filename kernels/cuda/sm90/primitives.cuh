// All the inline PTX for sm_90a: mbarriers, TMA, wgmma and clusters. The tests swap this file for a host version.
#pragma once
#include "common.cuh"

using u64 = unsigned long long;

// The 128-byte swizzle repeats every 1,024 bytes, so tiles need that alignment.
template <class T>
INLINE T& get_shared() {
    extern __shared__ __align__(1024) u8 aligned_shared[];
    return *(T*)aligned_shared;
}

INLINE u32 to_shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Tells the compiler that a value is equal in all lanes, so that it may use uniform registers and branches.
INLINE int broadcast_lane_zero(int value) { return __shfl_sync(0xFFFFFFFF, value, 0); }
INLINE bool is_true_in_any_lane(bool value) { return __any_sync(0xFFFFFFFF, value); }

// mbarriers. A phase completes when `arrival_count` threads and all the expected bytes have arrived.

INLINE void init_barrier(u64& barrier, int arrival_count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(to_shared_address(&barrier)), "r"(arrival_count) : "memory");
}

INLINE void fence_barrier_init() { asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory"); }

INLINE void arrive_barrier(u64& barrier) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(to_shared_address(&barrier)) : "memory");
}

INLINE void arrive_expect_bytes(u64& barrier, int byte_count) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(to_shared_address(&barrier)), "r"(byte_count) : "memory");
}

// Returns once phase number `phase` is complete. Phase -1 of a new barrier counts as complete.
INLINE void wait_barrier(u64& barrier, int phase) {
    asm volatile("{ .reg .pred done; RETRY: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra RETRY; }"
                 ::"r"(to_shared_address(&barrier)), "r"(phase & 1) : "memory");
}

// TMA. Addresses and sizes are multiples of 16 bytes.

struct alignas(64) TensorMap { u8 opaque[128]; };
#define TENSOR_MAP_PARAMETER const __grid_constant__

INLINE void load_bulk(void* destination, const void* source, int byte_count, u64& barrier) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];"
                 ::"r"(to_shared_address(destination)), "l"(source), "r"(byte_count), "r"(to_shared_address(&barrier)) : "memory");
}

// Weights that are read once should be evicted from L2 before activations and the KV cache.
INLINE u64 create_weight_policy(bool is_read_once) {
    u64 policy;
    if (is_read_once) asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    else asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(policy));
    return policy;
}

// Its two overloads are the only loads that may precede wait_for_predecessor(). No other TMA copy has a cache hint,
// which is how the audit recognizes them.
INLINE void load_weights_bulk(void* destination, const void* weights, int byte_count, u64& barrier, bool is_read_once) {
    asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1], %2, [%3], %4;"
                 ::"r"(to_shared_address(destination)), "l"(weights), "r"(byte_count), "r"(to_shared_address(&barrier)),
                 "l"(create_weight_policy(is_read_once)) : "memory");
}

// The tensor is (word, unit, tile, 1).
INLINE void load_weights_bulk(void* destination, const TensorMap& weights, int unit, int tile, u64& barrier, bool is_read_once) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint [%0], [%1, {0, %2, %3, 0}], [%4], %5;"
                 ::"r"(to_shared_address(destination)), "l"(&weights), "r"(unit), "r"(tile), "r"(to_shared_address(&barrier)),
                 "l"(create_weight_policy(is_read_once)) : "memory");
}

INLINE void prefetch_weights_bulk(const void* weights, int byte_count) {
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(weights), "r"(byte_count));
}

// Coordinates are innermost first. Elements out of range arrive as zeros and count toward the expected bytes.
INLINE void load_tensor(void* destination, const TensorMap& map, int x, int y, int z, int w, u64& barrier) {
    asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], [%6];"
                 ::"r"(to_shared_address(destination)), "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(to_shared_address(&barrier))
                 : "memory");
}

// Orders this thread's ordinary stores to shared memory before later accesses by wgmma and TMA.
INLINE void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// wgmma: accumulators (64 x N) += a (64 x 16) b (16 x N), across a warpgroup. Each warp holds 16 rows of the
// accumulators and of an `a` in registers, in the layout of mma().

INLINE void fence_wgmma() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
INLINE void commit_wgmma() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
INLINE void wait_wgmma() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory"); }

// Keeps the compiler from moving uses of a register across a fence or a wait.
INLINE void pin_register(float& value) { asm volatile("" : "+f"(value)::"memory"); }
INLINE void pin_register(u32& value) { asm volatile("" : "+r"(value)::"memory"); }

// Inline PTX must name every accumulator register, so there is an overload for each N.
#define NAMES_TEN(i) ", %" #i "0, %" #i "1, %" #i "2, %" #i "3, %" #i "4, %" #i "5, %" #i "6, %" #i "7, %" #i "8, %" #i "9"
#define NAMES_4 "%0, %1, %2, %3"
#define NAMES_8 NAMES_4 ", %4, %5, %6, %7"
#define NAMES_16 NAMES_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_16 ", %16, %17, %18, %19" NAMES_TEN(2) ", %30, %31"
#define NAMES_64 NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39" NAMES_TEN(4) NAMES_TEN(5) ", %60, %61, %62, %63"
#define NAMES_128 NAMES_64 ", %64, %65, %66, %67, %68, %69" NAMES_TEN(7) NAMES_TEN(8) NAMES_TEN(9) NAMES_TEN(10) NAMES_TEN(11) \
    ", %120, %121, %122, %123, %124, %125, %126, %127"
#define OPERANDS_4(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3])
#define OPERANDS_8(i) OPERANDS_4(i), OPERANDS_4(i + 4)
#define OPERANDS_16(i) OPERANDS_8(i), OPERANDS_8(i + 8)
#define OPERANDS_32(i) OPERANDS_16(i), OPERANDS_16(i + 16)
#define OPERANDS_64(i) OPERANDS_32(i), OPERANDS_32(i + 32)
#define OPERANDS_128(i) OPERANDS_64(i), OPERANDS_64(i + 64)
#define WGMMA(N, COUNT, TYPE) "wgmma.mma_async.sync.aligned.m64n" #N "k16.f32." TYPE "." TYPE " {" NAMES_##COUNT "}, "

#define WGMMA_SHARED(N, COUNT, TYPE, A, B, ACCUMULATE)                                                        \
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %" #ACCUMULATE ", 0; " WGMMA(N, COUNT, TYPE) "%" #A ", %" #B \
                 ", p, 1, 1, 0, 0; }" : OPERANDS_##COUNT(0) : "l"(a), "l"(b), "r"((int)accumulate))
#define WGMMA_REGISTERS(N, COUNT, TYPE, A0, A1, A2, A3, B, TRANSPOSE)                                                \
    asm volatile(WGMMA(N, COUNT, TYPE) "{%" #A0 ", %" #A1 ", %" #A2 ", %" #A3 "}, %" #B ", 1, 1, 1, %" #TRANSPOSE ";" \
                 : OPERANDS_##COUNT(0) : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"((int)TRANSPOSE_B))

// The numbers after N are those of the six operands that follow the accumulators; the first is also their count.
#define DEFINE_WGMMA(N, P0, P1, P2, P3, P4, P5)                                   \
    template <bool IS_BF16>                                                       \
    INLINE void wgmma_shared(float (&d)[P0], u64 a, u64 b, bool accumulate) {     \
        if constexpr (IS_BF16) WGMMA_SHARED(N, P0, "bf16", P0, P1, P2);           \
        else WGMMA_SHARED(N, P0, "f16", P0, P1, P2);                              \
    }                                                                             \
    template <bool IS_BF16, bool TRANSPOSE_B>                                     \
    INLINE void wgmma_registers(float (&d)[P0], const u32 (&a)[4], u64 b) {       \
        if constexpr (IS_BF16) WGMMA_REGISTERS(N, P0, "bf16", P0, P1, P2, P3, P4, P5); \
        else WGMMA_REGISTERS(N, P0, "f16", P0, P1, P2, P3, P4, P5);               \
    }

DEFINE_WGMMA(8, 4, 5, 6, 7, 8, 9)
DEFINE_WGMMA(16, 8, 9, 10, 11, 12, 13)
DEFINE_WGMMA(32, 16, 17, 18, 19, 20, 21)
DEFINE_WGMMA(64, 32, 33, 34, 35, 36, 37)
DEFINE_WGMMA(128, 64, 65, 66, 67, 68, 69)
DEFINE_WGMMA(256, 128, 129, 130, 131, 132, 133)

// Warp specialization: the producer warpgroup gives its registers to the consumers.

template <int COUNT>
INLINE void decrease_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT)); }

template <int COUNT>
INLINE void increase_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT)); }

INLINE void sync_named(int id, int thread_count) { asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(thread_count) : "memory"); }
INLINE void arrive_named(int id, int thread_count) { asm volatile("bar.arrive %0, %1;" ::"r"(id), "r"(thread_count) : "memory"); }

// Clusters. The barrier counts every thread of the cluster that has not exited.

INLINE void sync_cluster() { asm volatile("barrier.cluster.arrive.aligned; barrier.cluster.wait.aligned;" ::: "memory"); }

// Reads the shared memory of another block of the cluster, at the address that `pointer` has in this one.
INLINE float4 load_from_rank(const float4* pointer, int rank) {
    float4 v;
    asm volatile("{ .reg .u32 remote; mapa.shared::cluster.u32 remote, %4, %5; ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [remote]; }"
                 : "=f"(v.x), "=f"(v.y), "=f"(v.z), "=f"(v.w) : "r"(to_shared_address(pointer)), "r"(rank) : "memory");
    return v;
}
