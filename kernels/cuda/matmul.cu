// Everything that reads a weight matrix. Weights stay quantized in memory and become f16 in registers; sums are f32.
// The weights are the tensor cores' 16-row operand and the tokens the 8-column one, so few tokens waste little.
#include "epilogue.cuh"
#include "repack.cuh"

// sums[tile][j] += units[tile] x (the 8 tokens of group j), where tokens(j) points at this lane's 16 activations.
template <int TILES, int GROUPS, class Tokens>
INLINE void multiply(float (&sums)[TILES][GROUPS][4], const Unit* units, Tokens tokens) {
    UNROLLED(half, 2) {
        u32 a[TILES][2][4];
        UNROLLED(i, TILES) UNROLLED(pair, 8) a[i][pair / 4][pair % 4] = dequantize(units[i], 8 * half + pair);
        UNROLLED(j, GROUPS) {
            const uint4 b = ((const uint4*)tokens(j))[half];
            UNROLLED(i, TILES) mma(sums[i][j], a[i][0], b.x, b.y);
            UNROLLED(i, TILES) mma(sums[i][j], a[i][1], b.z, b.w);
        }
    }
}

// Few tokens: the time is that of reading the weights. They go straight from memory to registers, several units in
// flight for each warp. A block's 8 warps share one tile's columns, so that even a small matrix fills the GPU, and add
// their sums in a fixed order, so that the bits never vary.
constexpr int IN_FLIGHT = BITS <= 6 ? 4 : BITS <= 8 ? 3 : 2;

// The kernel before is still running, and memory would idle while it drains. Ask for the first 32 KB of the first tile.
INLINE void prefetch_then_wait(const u32* weights, int n_units) {
    const int n_words = n_units * UNIT_WORDS;
    if (32 * threadIdx.x < n_words) prefetch_weights(weights + (i64)blockIdx.x * n_words + 32 * threadIdx.x);
    wait_for_predecessor();
}

template <int GROUPS, class Row, class Factor>
INLINE void stream_tiles(const u32* weights, int n_tiles, int n_units, const Outputs& outputs, int n_tokens, Row row, Factor factor) {
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, first_token = blockIdx.y * 8 * GROUPS;
    float4* shares = (float4*)shared_memory();
    for (int tile = blockIdx.x; tile < n_tiles; tile += gridDim.x) {
        float sums[1][GROUPS][4] = {};
        for (int first = warp; first < n_units; first += 8 * IN_FLIGHT) {
            // Past the end, the last unit is taken again, with scales of zero. Given a branch instead, the assembler
            // moves each load down to its use, and only one is in flight.
            auto index = [&](int i) { return min(first + 8 * i, n_units - 1); };
            Unit units[IN_FLIGHT];
            UNROLLED(i, IN_FLIGHT) units[i] = load_global_unit(weights + (i64)tile * n_units * UNIT_WORDS + index(i) * UNIT_WORDS);
            UNROLLED(i, IN_FLIGHT) {
                units[i].keep_if(first + 8 * i < n_units);
                multiply(sums, units + i, [&](int j) { return row(min(first_token + 8 * j + lane / 4, n_tokens - 1)) + index(i) * 64 + lane % 4 * 16; });
            }
        }
        UNROLLED(j, GROUPS) shares[j * 256 + threadIdx.x] = float4{sums[0][j][0], sums[0][j][1], sums[0][j][2], sums[0][j][3]};
        __syncthreads();  // every warp's sums are written
        if (warp < GROUPS) {
            float sum[1][4] = {};
            UNROLLED(w, 8) UNROLLED(i, 4) sum[0][i] += ((const float*)(shares + warp * 256 + w * 32 + lane))[i];
            run_epilogue(sum, outputs, tile, first_token + 8 * warp + lane % 4 * 2, n_tokens, factor);
        }
        __syncthreads();  // and read, before the next tile's replace them
    }
}

// One token. Each block normalises the row for itself, which saves a launch. Shared memory: 4096 bytes, then the row.
KERNEL(256, 3) matvec_one(const u32* weights, int n_tiles, int width, Outputs outputs, const float* x, const float* gain, float epsilon) {
    const int n_units = ceil_div(width, 64);
    prefetch_then_wait(weights, n_units);
    u16* halves = (u16*)(shared_memory() + 4096);
    const float factor = to_halves(x, gain, epsilon, width, halves, (float*)shared_memory());
    __syncthreads();  // the whole row is written
    stream_tiles<1>(weights, n_tiles, n_units, outputs, 1, [&](int) { return halves; }, [&](int) { return factor; });
}

// 16 tokens for each blockIdx.y, from `prepare`. With `tasks`, each 16 have their own expert's n_tiles.
// Shared memory: 8192 bytes.
KERNEL(256, 2) matvec(const u32* weights, int n_tiles, int width, Outputs outputs, const u16* halves, const float* factors,
                      int n_tokens, const Task* tasks) {
    const int n_units = ceil_div(width, 64);
    prefetch_then_wait(weights, n_units);
    if (tasks) {
        const Task task = tasks[blockIdx.y];
        if (!task.count) return;
        weights += (i64)task.expert * n_tiles * n_units * UNIT_WORDS, n_tokens = 16 * blockIdx.y + task.count;
    }
    stream_tiles<2>(weights, n_tiles, n_units, outputs, n_tokens,
                    [&](int token) { return halves + token * n_units * 64; }, [&](int token) { return factors[min(token, n_tokens - 1)]; });
}

// Many tokens: the time is that of the arithmetic. A block takes 8 tiles by 128 tokens, and each of its warps 2 tiles
// by 64 tokens, so a weight is dequantized once for 8 mma. Later columns arrive in a ring of STAGES while these multiply.
constexpr int PITCH = 64 + 8;  // the padding spreads the tokens' rows over all banks

struct Stage {
    u16 tokens[128][PITCH];
    u32 units[8][UNIT_WORDS];
};

KERNEL(256) matmul(const u32* weights, int n_tiles, int width, Outputs outputs, const u16* halves, const float* factors, int n_tokens) {
    wait_for_predecessor();
    Stage* stages = (Stage*)shared_memory();
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, n_units = ceil_div(width, 64);
    const int first_token = blockIdx.x * 128, first_tile = blockIdx.y * 8, my_token = warp / 4 * 64, my_tile = warp % 4 * 2;

    // Rows past the end repeat the last one. Their sums are never stored.
    const u32* tile = weights + (i64)min(first_tile + warp, n_tiles - 1) * n_units * UNIT_WORDS;
    auto fetch = [&](int unit) {
        Stage& stage = stages[unit % STAGES];
        if (unit < n_units) {
            UNROLLED(i, 4) {
                const int token = 32 * i + threadIdx.x / 8, column = threadIdx.x % 8 * 8;
                const i64 row = min(first_token + token, n_tokens - 1);
                copy_async(&stage.tokens[token][column], halves + (row * n_units + unit) * 64 + column, true);
            }
            UNROLLED(i, (UNIT_WORDS + 127) / 128) {
                const int word = 128 * i + 4 * lane;
                if (word < UNIT_WORDS) copy_async(&stage.units[warp][word], tile + unit * UNIT_WORDS + word, true);
            }
        }
        copy_commit();
    };

    float sums[2][8][4] = {};
    UNROLLED(unit, STAGES - 1) fetch(unit);
    for (int unit = 0; unit < n_units; ++unit) {
        copy_wait<STAGES - 2>();
        __syncthreads();  // this stage has arrived for everyone, and everyone has left the one to be refilled
        fetch(unit + STAGES - 1);
        const Stage& stage = stages[unit % STAGES];
        Unit units[2];
        UNROLLED(i, 2) units[i] = load_unit(stage.units[my_tile + i], [](auto* from) { return *from; });
        multiply(sums, units, [&](int j) { return &stage.tokens[my_token + 8 * j + lane / 4][lane % 4 * 16]; });
    }

    const int token = first_token + my_token + lane % 4 * 2;
    auto get_factor = [&](int row) { return factors[min(row, n_tokens - 1)]; };
    UNROLLED(i, 2) run_epilogue(sums[i], outputs, first_tile + my_tile + i, token, n_tokens, get_factor);
}

// A warp for each unit of each token's row. Tied models keep one copy of the table for this and for the logits.
KERNEL(32) embed(const u32* weights, int width, const int* tokens, float scale, float* out) {
    wait_for_predecessor();
    const int token = tokens[blockIdx.x], first = blockIdx.y * 64 + threadIdx.x % 4 * 16;
    if (threadIdx.x / 4 != token % 8) return;
    const Unit unit = load_global_unit(weights + ((i64)(token / 16) * gridDim.y + blockIdx.y) * UNIT_WORDS);
    UNROLLED(i, 8) {
        const u32 pair = token % 16 < 8 ? dequantize(unit, 2 * i) : dequantize(unit, 2 * i + 1);
        if (first + 2 * i < width) *(float2*)(out + (i64)blockIdx.x * width + first + 2 * i) = float2{scale * half_to_float(pair), scale * half_to_float(pair >> 16)};
    }
}
