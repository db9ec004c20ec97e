// kernels/cuda/sm90/primitives.cuh, for the host.
#pragma once
#include "common.cuh"

using u64 = unsigned long long;

template <class T> T& get_shared() { return *(T*)host::shared(); }
inline u32 to_shared_address(const void* pointer) { return (const u8*)pointer - host::shared(); }

inline int broadcast_lane_zero(int value) {
    host::collective([](void* const* lanes) {
        for (int lane = 1; lane < 32; ++lane) *(int*)lanes[lane] = *(int*)lanes[0];
    }, &value);
    return value;
}

inline bool is_true_in_any_lane(bool value) {
    host::collective([](void* const* lanes) {
        bool result = false;
        for (int lane = 0; lane < 32; ++lane) result |= *(bool*)lanes[lane];
        for (int lane = 0; lane < 32; ++lane) *(bool*)lanes[lane] = result;
    }, &value);
    return value;
}

inline void __syncwarp() { host::collective([](void* const*) {}, nullptr); }

inline u32 atomicInc(u32* counter, u32 limit) {
    const u32 old = *counter;
    *counter = old >= limit ? 0 : old + 1;
    return old;
}

inline void init_barrier(u64& barrier, int arrival_count) { host::init_mbarrier(&barrier, arrival_count); }
inline void fence_barrier_init() {}
inline void arrive_barrier(u64& barrier) { host::arrive_mbarrier(&barrier, 0); }
inline void arrive_expect_bytes(u64& barrier, int byte_count) { host::arrive_mbarrier(&barrier, byte_count); }
inline void wait_barrier(u64& barrier, int phase) { host::wait_mbarrier(&barrier, phase & 1); }

inline void load_weights_bulk(void* destination, const void* weights, int byte_count, u64& barrier, bool) {
    host::copy_bulk(destination, weights, byte_count, &barrier);
}

inline void load_bulk(void* destination, const void* source, int byte_count, u64& barrier) {
    if (!host::has_waited()) host::fail("a copy began before the wait");
    host::copy_bulk(destination, source, byte_count, &barrier);
}

inline void prefetch_weights_bulk(const void* weights, int byte_count) {
    if (byte_count <= 0 || byte_count % 16 || (size_t)weights % 16) host::fail("a misaligned bulk prefetch");
}

struct TensorMap {
    host::TensorMap fields;
    u8 padding[128 - sizeof fields];
};
#define TENSOR_MAP_PARAMETER const

inline void load_weights_bulk(void* destination, const TensorMap& weights, int unit, int tile, u64& barrier, bool) {
    host::copy_tensor(destination, weights.fields, {0, unit, tile, 0}, &barrier);
}

inline void load_tensor(void* destination, const TensorMap& map, int x, int y, int z, int w, u64& barrier) {
    if (!host::has_waited()) host::fail("a copy began before the wait");
    host::copy_tensor(destination, map.fields, {x, y, z, w}, &barrier);
}

inline void fence_async_proxy() {}

using host::commit_wgmma;
using host::fence_wgmma;
template <int PENDING> void wait_wgmma() { host::wait_wgmma(PENDING); }
template <class T> void pin_register(T&) {}

template <bool IS_BF16, int COUNT>
void wgmma_shared(float (&d)[COUNT], u64 a, u64 b, bool accumulate) {
    host::issue_wgmma({d, 2 * COUNT, nullptr, a, b, IS_BF16, false, accumulate});
}

template <bool IS_BF16, bool TRANSPOSE_B, int COUNT>
void wgmma_registers(float (&d)[COUNT], const u32 (&a)[4], u64 b) {
    host::issue_wgmma({d, 2 * COUNT, a, 0, b, IS_BF16, TRANSPOSE_B, true});
}

template <int COUNT> void decrease_registers() {}
template <int COUNT> void increase_registers() {}
inline void sync_named(int id, int thread_count) { host::arrive_named(id, thread_count, true); }
inline void arrive_named(int id, int thread_count) { host::arrive_named(id, thread_count, false); }
using host::sync_cluster;
inline float4 load_from_rank(const float4* pointer, int rank) { return *(const float4*)host::map_to_rank(pointer, rank); }
