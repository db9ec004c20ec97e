// Quantized weights, stored in the order in which the tensor cores want them. Constants: BITS, ZERO, GROUP,
// HAS_OFFSET, and TABLE_0 to TABLE_3 (the 16 bytes that 4-bit codes stand for, or zeros).
//
// A matrix is cut into tiles of 16 rows, and a tile into units of 64 columns. Lane 4g + t of a warp owns columns 16t to
// 16t + 15 of the unit's rows g and g + 8. A dot product does not mind the order of its terms, so these serve as the
// lane's `a` operands of four mma, and the 16 activations that go with them are 32 adjacent bytes. They also fall in
// one group, so a lane needs one scale for each row.
//
// A lane's 16 pairs of codes fill BITS words, in planes of 16, 8, 4, 2 or 1 bits (5 = 4 + 1). The two codes of a pair
// lie 16 bits apart, so one shift and one mask serve both.   weight = (code - ZERO) * scale + offset
#pragma once
#include "common.cuh"

constexpr bool QUANTIZED = BITS < 16;  // otherwise the codes are f16 weights
constexpr int SCALE_WORDS = QUANTIZED ? 8 * 64 / GROUP : 0;
constexpr int UNIT_WORDS = 32 * BITS + SCALE_WORDS * (1 + HAS_OFFSET);

struct Unit {
    u32 codes[BITS], scales, offsets;  // the last two are pairs, for rows g and g + 8

    INLINE void keep_if(bool keep) {
        scales = keep ? scales : 0, offsets = keep ? offsets : 0;
        if (!QUANTIZED) UNROLLED(w, BITS) codes[w] = keep ? codes[w] : 0;
    }
};

// Where a lane's words are in a unit: as many as possible in fours, for coalesced 16-byte loads.
INLINE int code_word(int lane, int w) { return w < BITS / 4 * 4 ? w / 4 * 128 + lane * 4 + w % 4 : w * 32 + lane; }
INLINE int scale_word(int lane) { return 32 * BITS + lane * 16 / GROUP; }

template <class Load>
INLINE Unit load_unit(const u32* at, Load load) {
    const int lane = threadIdx.x % 32;
    Unit unit{};
    UNROLLED(i, BITS / 4) {
        const uint4 v = load((const uint4*)(at + code_word(lane, 4 * i)));
        unit.codes[4 * i] = v.x, unit.codes[4 * i + 1] = v.y, unit.codes[4 * i + 2] = v.z, unit.codes[4 * i + 3] = v.w;
    }
    UNROLLED(i, BITS % 4) unit.codes[BITS - 1 - i] = load(at + code_word(lane, BITS - 1 - i));
    if (QUANTIZED) unit.scales = load(at + scale_word(lane));
    if (HAS_OFFSET) unit.offsets = load(at + scale_word(lane) + SCALE_WORDS);
    return unit;
}

INLINE Unit load_global_unit(const u32* at) {
    return load_unit(at, [](auto* from) { return load_weights(from); });
}

// Calls visit(word, shift, mask, place) for each plane of a pair: its bits there are the code's bits from `place` up.
template <class Visit>
INLINE void for_each_plane(int pair, Visit visit) {
    UNROLLED(p, 5) {
        const int width = 16 >> p, place = BITS & -2 * width;
        if (BITS & width) visit(place + pair * width / 16, pair * width % 16, ((1u << width) - 1) * 0x10001, place);
    }
}

// The table's bytes for the four codes in the low half. A permute picks from 8 bytes, so the top bit needs its own.
INLINE u32 look_up(u32 codes) {
    const u32 low = __byte_perm(TABLE_0, TABLE_1, codes & 0x7777), high = __byte_perm(TABLE_2, TABLE_3, codes & 0x7777);
    return __byte_perm(low, high, 0x3210 | (codes & 0x8888) >> 1);
}

// Odd pairs stay one plane higher in their halves, which saves their shift.
INLINE constexpr int get_quant_shift(int pair) { return TABLE_0 || BITS >= 8 ? 0 : pair % 2 * (BITS >= 4 ? 4 : 2); }

// Pair p is the lane's columns 2 (p / 2) and the next, of row g + 8 (p % 2). Returns its two quants, shifted left by
// get_quant_shift(p) within their halves, ORed with `exponents`.
INLINE u32 extract_quants(const Unit& unit, int pair, u32 exponents) {
    if (TABLE_0) {
        const u32 word = unit.codes[pair / 4 % BITS];
        return mask_into(__byte_perm(look_up(word), look_up(word >> 16), 0x400 + 0x101 * (pair % 4)), 0x00FF00FF, exponents);
    }
    u32 quants = exponents;
    for_each_plane(pair, [&](int word, int shift, u32 mask, int place) {
        const int target = place + get_quant_shift(pair);
        const u32 bits = shift >= target ? unit.codes[word] >> (shift - target) : unit.codes[word] << (target - shift);
        quants = mask_into(bits, mask << target, quants);
    });
    return quants;
}

INLINE u32 dequantize(const Unit& unit, int pair) {
    if (!QUANTIZED) return unit.codes[pair % BITS];
    // In the f16 number 1024 >> shift, bit `shift` is worth 1.
    const int shift = get_quant_shift(pair);
    const u32 exponents = HALVES_1024 - shift * 0x04000400;
    const u32 centered = subtract_pairs(extract_quants(unit, pair, exponents), exponents + (ZERO << shift) * 0x10001);
    const u32 row = pair % 2 ? 0x3232 : 0x1010;  // picks the high or the low half, twice
    return multiply_add_pairs(centered, __byte_perm(unit.scales, 0, row), __byte_perm(unit.offsets, 0, row));
}
