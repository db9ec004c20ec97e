// What the Hopper kernels share: a ring of stages between a producer and its consumers, and wgmma's descriptors.
#pragma once
#include "sm90/primitives.cuh"

constexpr int MAX_STAGES = 8;

// A position in a ring. The producer and each consumer advance their own.
struct Cursor {
    int stage = 0, phase = 0;

    INLINE void advance(int stage_count) {
        if (++stage < stage_count) return;
        stage = 0;
        ++phase;
    }
};

struct Ring {
    u64 full[MAX_STAGES], empty[MAX_STAGES];

    INLINE void init(int stage_count, int consumer_warp_count) {
#pragma unroll 1
        for (int stage = 0; stage < stage_count; ++stage) {
            init_barrier(full[stage], 1);
            init_barrier(empty[stage], consumer_warp_count);
        }
        fence_barrier_init();
    }

    // The whole producer warp waits until the stage is free. Returns the barrier that its copies must signal.
    INLINE u64& acquire(Cursor cursor, int byte_count) {
        wait_barrier(empty[cursor.stage], cursor.phase - 1);
        __syncwarp();  // no lane may still be waiting when the barrier's parity repeats
        if (threadIdx.x % 32 == 0) arrive_expect_bytes(full[cursor.stage], byte_count);
        __syncwarp();
        return full[cursor.stage];
    }

    INLINE void wait(Cursor cursor) { wait_barrier(full[cursor.stage], cursor.phase); }

    // Call it after a warp-wide instruction, so that every lane has finished reading the stage.
    INLINE void release(Cursor cursor) {
        if (threadIdx.x % 32 == 0) arrive_barrier(empty[cursor.stage]);
    }
};

// An operand of 128-byte rows, in which 16-byte chunk c of row r is stored at chunk c ^ (r % 8).
// `panel_bytes` is the distance between panels of 64 columns; only a transposed operand uses it.
// Adding n to a descriptor advances it by 16 n bytes.
INLINE u64 make_descriptor(const void* tile, int panel_bytes = 16) {
    return (to_shared_address(tile) & 0x3FFFF) >> 4 | (u64)(panel_bytes >> 4) << 16 | (u64)(1024 >> 4) << 32 | 1ull << 62;
}

template <class T, int COUNT>
INLINE void pin_registers(T (&values)[COUNT]) { UNROLLED(i, COUNT) pin_register(values[i]); }
