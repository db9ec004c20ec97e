// Converts a GGUF tensor to the layout of weights.cuh, once, at load.
#pragma once
#include "weights.cuh"

// One number of a file's block, as a sum over some of its bits. `weights.py` derives these from the format's description.
struct Field {
    int base;
    struct { int bit, worth; } terms[8];

    INLINE int of(const u8* block) const {
        int value = base;
#pragma unroll 1
        for (int i = 0; i < 8 && terms[i].worth; ++i) value += (block[terms[i].bit / 8] >> terms[i].bit % 8 & 1) * terms[i].worth;
        return value;
    }
};

// From the file's blocks to units, a warp for each. With an `up` matrix, a tile is 8 rows of `rows` above 8 of `up`,
// so that a gate and the value it gates end in one thread. `fields` has a block's codes, subscales, then suboffsets.
KERNEL(32) repack(const u8* rows, const u8* up, int n_rows, int width, const Field* fields, int block_size,
                  int block_bytes, int scale_at, int scale_is_exponent, int offset_at, int offset_sign, u32* out) {
    wait_for_predecessor();
    const int lane = threadIdx.x, tile = blockIdx.x, first = blockIdx.y * 64 + lane % 4 * 16;
    Unit unit{};
    UNROLLED(half, 2) {
        const int row = (up ? 8 * tile : 16 * tile + 8 * half) + lane / 4, at = first % block_size;
        if (row >= n_rows || first >= width) continue;
        const u8* block = (up && half ? up : rows) + ((i64)row * width + first) / block_size * block_bytes;
        UNROLLED(column, 16) {
            if (first + column >= width) continue;
            const u32 code = QUANTIZED ? fields[at + column].of(block) : ((const u16*)block)[column];
            for_each_plane(column / 2 * 2 + half, [&](int word, int shift, u32 mask, int place) {
                unit.codes[word] |= (code >> place & mask & 0xFFFF) << (shift + column % 2 * 16);
            });
        }
        auto product = [&](int number_at, int field) {
            const float number = scale_is_exponent ? __uint_as_float(block[number_at] << 23) / 2 : half_to_float(*(const u16*)(block + number_at));
            return number * (signed char)fields[field + at / GROUP].of(block);
        };
        if (QUANTIZED) unit.scales |= pack(product(scale_at, block_size), 0) << 16 * half;
        if (HAS_OFFSET) unit.offsets |= pack(offset_sign * product(offset_at, block_size + block_size / GROUP), 0) << 16 * half;
    }
    out += ((i64)tile * gridDim.y + blockIdx.y) * UNIT_WORDS;
    UNROLLED(w, BITS) out[code_word(lane, w)] = unit.codes[w];
    if (lane * 16 % GROUP) return;  // the group's first lane writes for all
    if (QUANTIZED) out[scale_word(lane)] = unit.scales;
    if (HAS_OFFSET) out[scale_word(lane) + SCALE_WORDS] = unit.offsets;
}
