// Rotary position embeddings.
#pragma once
#include "common.cuh"

// `turns` is each pair's frequency in whole turns, and is f64 because an f32 angle drifts at long context.
struct Rope {
    const double* turns;
    i64 n_pairs, neox;
    float magnitude;

    INLINE bool is_second(int element) const { return neox ? element >= (int)n_pairs : element % 2; }
    INLINE bool is_rotated(int element) const { return element < 2 * (int)n_pairs; }
    INLINE int get_pair(int element) const { return neox ? element - is_second(element) * (int)n_pairs : element / 2; }

    // The cosine and the sine, times the magnitude.
    INLINE float2 compute_rotation(int position, int pair) const {
        const double angle = position * turns[pair];
        float sine, cosine;
        sincospif(2 * (float)(angle - rint(angle)), &sine, &cosine);
        return float2{magnitude * cosine, magnitude * sine};
    }

    // An element of a head, and the element that the sine multiplies.
    INLINE float2 load_pair(const float* head, int element, bool rotates) const {
        const int distance = neox ? n_pairs : 1;
        return float2{head[element], !rotates ? 0 : is_second(element) ? head[element - distance] : -head[element + distance]};
    }
};

INLINE float rotate(float2 pair, float2 rotation) { return fmaf(pair.x, rotation.x, pair.y * rotation.y); }
