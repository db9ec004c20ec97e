// The paged cache. A page is [keys, values][kv head], so what one head needs from a page is contiguous: PAGE rows of
// 16, 8 or 4 bits a number and then, unless they are f16, a scale for each 32 numbers (as in q8_0 and q4_0).
#pragma once
#include "common.cuh"

constexpr int PAGE = 32;  // tokens

INLINE constexpr int code_bytes(int bits, int size) { return PAGE * size * bits / 8; }
INLINE constexpr int head_bytes(int bits, int size) { return code_bytes(bits, size) + (bits < 16 ? PAGE * size / 16 : 0); }

// The queries are a sequence's last tokens. Its pages start at pages[first_page].
struct Span {
    int first_row, n_queries, n_keys, first_page;
};

// A layer's keys, or its values.
struct Cached {
    u8* at;
    i64 page_bytes, bits, size;

    INLINE u8* head(int page, int kv_head) const { return at + page * page_bytes + kv_head * head_bytes(bits, size); }

    // `i` counts the numbers of one head in a page.
    INLINE float read(const u8* head, int i) const {
        if (bits == 16) return half_to_float(((const u16*)head)[i]);
        const int code = bits == 8 ? head[i] - 128 : (head[i / 2] >> i % 2 * 4 & 15) - 8;
        return code * half_to_float(((const u16*)(head + code_bytes(bits, size)))[i / 32]);
    }

    // Unless they are f16, a warp writes 32 adjacent numbers together, and rounds them as llama.cpp does.
    INLINE void write(u8* head, int i, float x) const {
        if (bits == 16) {
            ((u16*)head)[i] = pack(x, 0);
            return;
        }
        const float top = max_across<32>(x), bottom = max_across<32>(-x);
        const float scale = bits == 8 ? fmaxf(top, bottom) / 127 : (top > bottom ? top : -bottom) / -8;
        const float scaled = scale ? x * (1 / scale) : 0;
        const float code = bits == 8 ? roundf(scaled) + 128 : min((int)(scaled + 8.5f), 15), next = from_lane_xor(code, 1);
        if (bits == 8) head[i] = code;
        else if (i % 2 == 0) head[i / 2] = code + 16 * next;
        if (i % 32 == 0) ((u16*)(head + code_bytes(bits, size)))[i / 32] = pack(scale, 0);
    }
};

// Eight numbers of a quantized head, from the `i`th on, as f16.
template <int BITS, int SIZE>
INLINE uint4 read_eight(const u8* head, int i) {
    const u32* codes = (const u32*)head + i * BITS / 32;
    const u32 scale = ((const u16*)(head + code_bytes(BITS, SIZE)))[i / 32] * 0x10001u;
    auto pair = [&](int p) {
        const u32 bits = codes[p * BITS / 16] >> 2 * BITS * p % 32;
        const u32 apart = __byte_perm(bits, bits >> BITS, 0x5410);  // the second code moves to the high half
        return scale_codes(mask_into(apart, ((1 << BITS) - 1) * 0x10001, HALVES_1024), 1 << (BITS - 1), scale, 0);
    };
    return uint4{pair(0), pair(1), pair(2), pair(3)};
}
