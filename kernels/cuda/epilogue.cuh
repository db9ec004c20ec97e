// The matmul epilogue: scaling, gating, the residual and the soft cap, then the store.
#pragma once
#include "common.cuh"

// Up to three matrices with one input are stacked and run as one, each starting on a new tile.
struct Outputs {
    float* at[3];
    i64 width[3];
    const float* add;
    i64 gated;  // the Activation, or 0
    float cap;
};

// Turns a warp's sums for one tile into outputs. Fragment j is the result of an mma whose first token, in this lane, is
// `token + 8 * j`; it is skipped unless `is_owned(j)`. Each step is a pass of its own, so that an unused one costs one
// branch, and so that all loads precede the stores: nothing is restrict, so a later load would wait for them.
template <int COUNT, class GetFactor, class IsOwned>
INLINE void run_epilogue(float (&sums)[COUNT][4], const Outputs& outputs, int tile, int token, int token_count,
                         GetFactor get_factor, IsOwned is_owned) {
    float* destination = outputs.at[0];
    int width = outputs.width[0];
    UNROLLED(i, 2) {
        if (tile * 16 < width || !outputs.at[i + 1]) break;
        tile -= ceil_div(width, 16);
        destination = outputs.at[i + 1];
        width = outputs.width[i + 1];
    }
    const int activation = outputs.gated, column = tile * (activation ? 8 : 16) + threadIdx.x % 32 / 4;
    const i64 first_index = (i64)token * width + column;
    const int row_counts[2] = {column < width ? token_count - token : 0, column + 8 < width && !activation ? token_count - token : 0};
    // Element i of a fragment is token i % 2 of column 8 (i / 2).
    auto exists = [&](int j, int i) { return is_owned(j) && 8 * j + i % 2 < row_counts[i / 2]; };
    auto get_offset = [&](int j, int i) { return (8 * j + i % 2) * width + i / 2 * 8; };

    UNROLLED(j, COUNT) UNROLLED(i, 4) sums[j][i] *= get_factor(token + 8 * j + i % 2);
    if (activation) UNROLLED(j, COUNT) UNROLLED(i, 2) sums[j][i] = activate(activation, sums[j][i]) * sums[j][2 + i];
    if (outputs.add) UNROLLED(j, COUNT) UNROLLED(i, 4) sums[j][i] += exists(j, i) ? (outputs.add + first_index)[get_offset(j, i)] : 0;
    if (outputs.cap) UNROLLED(j, COUNT) UNROLLED(i, 4) sums[j][i] = soft_cap(sums[j][i], outputs.cap);
    UNROLLED(j, COUNT) UNROLLED(i, 4) if (exists(j, i)) (destination + first_index)[get_offset(j, i)] = sums[j][i];
}

template <int COUNT, class GetFactor>
INLINE void run_epilogue(float (&sums)[COUNT][4], const Outputs& outputs, int tile, int token, int token_count, GetFactor get_factor) {
    run_epilogue(sums, outputs, tile, token, token_count, get_factor, [](int) { return true; });
}
