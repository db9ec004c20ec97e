#pragma once
#include "primitives.cuh"

#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); ++i)
#define MINUS_INFINITY __int_as_float(0xFF800000)

constexpr float LOG2_E = 1.4426950408889634f;

INLINE int ceil_div(int a, int b) { return (a + b - 1) / b; }
INLINE float sigmoid(float x) { return __fdividef(1, 1 + fast_exp2(-LOG2_E * x)); }
INLINE float soft_cap(float x, float cap) { return cap * (2 * sigmoid(__fdividef(2 * x, cap)) - 1); }  // cap tanh(x / cap)

enum Activation { SILU = 1, GELU, SIGMOID };
INLINE float activate(int kind, float x) {
    return (kind == SIGMOID ? 1 : x) * sigmoid(kind == GELU ? 1.5957691216f * (x + 0.044715f * x * x * x) : x);
}

// Up to 16 rows that go through one expert; see experts.cu.
struct Task {
    int expert, count;
};

// The last bit of 1024 in f16 is worth 1, so putting a code there converts it. Returns (code - zero) * scale + offset.
constexpr u32 HALVES_1024 = 0x64006400;
INLINE u32 scale_codes(u32 codes_in_1024, int zero, u32 scales, u32 offsets) {
    return multiply_add_pairs(subtract_pairs(codes_in_1024, HALVES_1024 + zero * 0x10001), scales, offsets);
}

// Over every STRIDE-th lane of each run of LANES lanes; all of them get the result.
template <int LANES, int STRIDE = 1>
INLINE float sum_across(float value) {
#pragma unroll
    for (int mask = STRIDE; mask < LANES; mask *= 2) value += from_lane_xor(value, mask);
    return value;
}

template <int LANES, int STRIDE = 1>
INLINE float max_across(float value) {
#pragma unroll
    for (int mask = STRIDE; mask < LANES; mask *= 2) value = fmaxf(value, from_lane_xor(value, mask));
    return value;
}

// A block of 256 threads turns a row of activations, RMS-normalised if there is a `gain`, into f16, with zeros up to
// a multiple of 64 columns. The row is scaled to a peak of 1024, so that none overflows; the factor that undoes this
// is returned. `exchange` is 16 floats of shared memory.
INLINE float to_halves(const float* x, const float* gain, float epsilon, int width, u16* halves, float* exchange) {
    auto with_gain = [&](float4 v, int i) {
        const float4 g = gain ? *(const float4*)(gain + i) : float4{1, 1, 1, 1};
        return float4{v.x * g.x, v.y * g.y, v.z * g.z, v.w * g.w};
    };
    float squares = 0, peak = 1e-30f;
#pragma unroll 4
    for (int i = 4 * threadIdx.x; i < width; i += 1024) {
        const float4 v = *(const float4*)(x + i), g = with_gain(v, i);
        squares += v.x * v.x + v.y * v.y + v.z * v.z + v.w * v.w;
        peak = fmaxf(peak, fmaxf(fmaxf(fabsf(g.x), fabsf(g.y)), fmaxf(fabsf(g.z), fabsf(g.w))));
    }
    squares = sum_across<32>(squares), peak = max_across<32>(peak);
    if (threadIdx.x % 32 == 0) exchange[threadIdx.x / 32] = squares, exchange[8 + threadIdx.x / 32] = peak;
    __syncthreads();  // every warp's share is written
    squares = sum_across<8>(exchange[threadIdx.x % 8]), peak = max_across<8>(exchange[8 + threadIdx.x % 8]);

    const float up = 1024 / peak;
#pragma unroll 4
    for (int i = 4 * threadIdx.x; i < ceil_div(width, 64) * 64; i += 1024) {
        const float4 v = i < width ? with_gain(*(const float4*)(x + i), i) : float4{};
        *(uint2*)(halves + i) = uint2{pack(v.x * up, v.y * up), pack(v.z * up, v.w * up)};
    }
    return peak / 1024 * (gain ? rsqrtf(squares / width + epsilon) : 1);
}
