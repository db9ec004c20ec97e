// kernels/cuda/primitives.cuh and CUDA's built-ins, for the host. `workbench gpu-check` holds a real GPU to the same
// reading of the PTX manual that these follow.
#pragma once
#include <stddef.h>

#include <utility>

#include "runtime.h"

#define KERNEL(...) static void
#define INLINE inline
#define __syncthreads host::barrier
#define fmaf __builtin_fmaf
#define fmaxf __builtin_fmaxf
#define fabsf __builtin_fabsf
#define roundf __builtin_roundf
#define log1pf __builtin_log1pf
#define rint __builtin_rint

using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using i64 = long long;

struct alignas(8) uint2 { u32 x, y; };
struct alignas(16) uint4 { u32 x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };

inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline float __int_as_float(u32 bits) { return __uint_as_float(bits); }
inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / __builtin_sqrtf(x); }
inline float fast_exp2(float x) { return __builtin_exp2f(x); }
inline u32 mask_into(u32 bits, u32 mask, u32 rest) { return (bits & mask) | rest; }

inline void sincospif(float x, float* sine, float* cosine) {
    *sine = __builtin_sin(x * 3.141592653589793), *cosine = __builtin_cos(x * 3.141592653589793);
}

inline u32 __byte_perm(u32 a, u32 b, u32 picks) {
    u32 result = 0;
    for (int i = 0; i < 4; ++i) result |= u32((a | (unsigned long long)b << 32) >> 8 * (picks >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

inline u8* shared_memory() { return host::shared(); }
inline void wait_for_predecessor() { host::waited(); }
inline void prefetch_weights(const void*) {}
template <class T> T load_weights(const T* at) { return *at; }
inline uint4 load_streaming(const uint4* source) { return *source; }
inline void copy_async(void* to, const void* from, bool valid) { host::copy_later(to, from, valid); }
inline void copy_commit() { host::commit(); }
template <int PENDING> void copy_wait() { host::deliver(PENDING); }

inline float half_to_float(u16 half) { return __builtin_bit_cast(_Float16, half); }

template <bool BRAIN = false>
u32 pack(float low, float high) {
    auto rounded = [](float x) -> u32 {
        const u32 bits = __float_as_uint(x);
        if (!BRAIN) return __builtin_bit_cast(u16, (_Float16)x);
        return x != x ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
    };
    return rounded(low) | rounded(high) << 16;
}

inline u32 multiply_add_pairs(u32 a, u32 b, u32 c) {
    auto half = [&](int at) { return half_to_float(a >> at) * half_to_float(b >> at) + half_to_float(c >> at); };
    return pack(half(0), half(16));
}

inline u32 subtract_pairs(u32 a, u32 b) { return multiply_add_pairs(b, pack(-1, -1), a); }

inline float from_lane_xor(float value, int mask) {
    struct Lane { float value; int mask; float result; } mine{value, mask, 0};
    host::collective([](void* const* lanes) {
        for (int i = 0; i < 32; ++i) ((Lane*)lanes[i])->result = ((Lane*)lanes[i ^ ((Lane*)lanes[i])->mask])->value;
    }, &mine);
    return mine.result;
}

template <bool TRANSPOSED>
void load_matrices(u32 (&m)[4], const u16* row) {
    struct Lane { u32* m; const u16* row; } mine{m, row};
    host::check_shared(row, 16);
    host::collective([](void* const* lanes) {
        for (int lane = 0; lane < 32; ++lane)
            for (int i = 0; i < 4; ++i) {
                auto at = [&](int r, int c) -> u32 { return ((Lane*)lanes[8 * i + (TRANSPOSED ? c : r)])->row[TRANSPOSED ? r : c]; };
                ((Lane*)lanes[lane])->m[i] = at(lane / 4, lane % 4 * 2) | at(lane / 4, lane % 4 * 2 + 1) << 16;
            }
    }, &mine);
}

inline u32 transpose_matrix(u32 pair) {
    host::collective([](void* const* lanes) {
        u16 matrix[8][8];
        for (int i = 0; i < 64; ++i) matrix[i % 8][i / 8] = ((u16*)lanes[i / 2])[i % 2];
        for (int i = 0; i < 64; ++i) ((u16*)lanes[i / 2])[i % 2] = matrix[i / 8][i % 8];
    }, &pair);
    return pair;
}

template <bool BRAIN = false>
void mma(float (&c)[4], const u32 (&a)[4], u32 b0, u32 b1) {
    struct Lane { float* c; const u32* a; u32 b[2]; } mine{c, a, {b0, b1}};
    host::collective([](void* const* lanes) {
        auto value = [](u32 pair, int i) { return BRAIN ? __uint_as_float(pair >> 16 * i << 16) : half_to_float(pair >> 16 * i); };
        float left[16][16], right[16][8], product[16][8] = {};
        for (int lane = 0; lane < 32; ++lane)
            for (int i = 0, g = lane / 4, t = lane % 4; i < 8; ++i) {
                left[g + i / 2 % 2 * 8][2 * t + i % 2 + i / 4 * 8] = value(((Lane*)lanes[lane])->a[i / 2], i % 2);
                if (i < 4) right[2 * t + i % 2 + i / 2 * 8][g] = value(((Lane*)lanes[lane])->b[i / 2], i % 2);
            }
        for (int row = 0; row < 16; ++row)
            for (int k = 0; k < 16; ++k)
                for (int column = 0; column < 8; ++column) product[row][column] += left[row][k] * right[k][column];
        for (int lane = 0; lane < 32; ++lane)
            for (int i = 0; i < 4; ++i) ((Lane*)lanes[lane])->c[i] += product[lane / 4 + i / 2 * 8][lane % 4 * 2 + i % 2];
    }, &mine);
}

// As the driver does: take sizeof(parameter) bytes from each address. Our launcher ends the list with a null.
template <class... Parameters, size_t... I>
void call(void (*kernel)(Parameters...), void** at, std::index_sequence<I...>) {
    if ((!at[I] || ...) || at[sizeof...(I)]) return host::fail("the wrong number of arguments");
    if (((at[I + 1] && (char*)at[I + 1] - (char*)at[I] != (sizeof(Parameters) + 7) / 8 * 8) || ...))
        return host::fail("an argument of the wrong size");
    kernel(*(Parameters*)at[I]...);
}

template <class... Parameters>
void call(void (*kernel)(Parameters...), void** at) { call(kernel, at, std::index_sequence_for<Parameters...>{}); }

template <class... Parameters>
int count_slots(void (*)(Parameters...)) { return (1 + ... + (1 + (sizeof(Parameters) + 7) / 8)); }
