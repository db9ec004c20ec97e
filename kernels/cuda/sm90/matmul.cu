// Two or more tokens times a quantized matrix, with wgmma. Constants: those of weights.cuh, TOKENS (for each block),
// WARPGROUPS (consumers, of 64 weight rows each), DEPTH (units in a stage) and RESIDENT_BLOCKS (on a multiprocessor).
//
// The weights are dequantized in registers and are wgmma's `a` operand, whose layout is that of mma.sync. The
// activations are its `b` operand, and are already swizzled in global memory, so a producer warp fills a stage with
// two TMA copies, since it issues them one at a time. With few tokens, a cluster of blocks splits the columns
// (split-K), and adds the partial sums in a fixed order.
#include "epilogue.cuh"
#include "sm90/pipeline.cuh"
#include "weights.cuh"

constexpr int WARPS = 4 * WARPGROUPS;
// 128 accumulators need more than an equal share of the registers, and only a whole warpgroup can give up its own.
constexpr bool REBALANCES = TOKENS == 256;
constexpr int THREADS = 32 * WARPS + (REBALANCES ? 128 : 32);

struct alignas(1024) Stage {
    u16 activations[DEPTH][TOKENS][64];
    u32 weights[WARPS][DEPTH][UNIT_WORDS];
};

struct Shared {
    Ring ring;
    float factors[TOKENS];
    Stage stages[1];  // the launch sets their number
};

// Both operands are padded with zeros to whole stages.
INLINE int count_padded_units(int width) { return ceil_div(width, 64 * DEPTH) * DEPTH; }

// A block normalizes one token, and writes it as f16 in the layout [token block][unit][TOKENS][64]. Within a unit,
// columns go in the order of the lanes' weights. Shared memory: 64 bytes, then the row as f16.
KERNEL(256) prepare_swizzled(const float* x, const float* gain, float epsilon, int width, uint4* out, float* factors) {
    wait_for_predecessor();
    const int token = blockIdx.x, unit_count = count_padded_units(width);
    u32* pairs = (u32*)(shared_memory() + 64);
    const float factor = to_halves(x + (i64)token * width, gain, epsilon, width, (u16*)pairs, (float*)shared_memory());
    if (threadIdx.x == 0) factors[token] = factor;
    __syncthreads();  // the whole row is written
    for (int i = threadIdx.x; i < 8 * unit_count; i += 256) {
        const u32* source = pairs + i / 8 * 32 + i % 8;
        const i64 row = ((i64)(token / TOKENS) * unit_count + i / 8) * TOKENS + token % TOKENS;
        out[8 * row + (i % 8 ^ token % 8)] = i / 8 * 64 < width ? uint4{source[0], source[8], source[16], source[24]} : uint4{};
    }
}

// Adds the accumulators of all blocks of the cluster. Afterward a block has the totals of the fragments that it owns.
template <class IsOwner>
INLINE void reduce_across_cluster(float (&fragments)[TOKENS / 8][4], float4* exchange, IsOwner is_owner) {
    exchange += threadIdx.x;
    UNROLLED(j, TOKENS / 8) exchange[j * 32 * WARPS] = float4{fragments[j][0], fragments[j][1], fragments[j][2], fragments[j][3]};
    sync_cluster();  // every block's partial sums are written
    UNROLLED(j, TOKENS / 8) {
        if (!is_owner(j)) continue;
        float (&total)[4] = fragments[j];
        UNROLLED(i, 4) total[i] = 0;
#pragma unroll 2
        for (int rank = 0; rank < gridDim.z; ++rank) {
            const float4 partial = load_from_rank(exchange + j * 32 * WARPS, rank);
            total[0] += partial.x;
            total[1] += partial.y;
            total[2] += partial.z;
            total[3] += partial.w;
        }
    }
}

// The grid is (token blocks, row blocks, splits), and a cluster is all the splits, whose number is a power of two.
KERNEL(THREADS, RESIDENT_BLOCKS) matmul_sm90(TENSOR_MAP_PARAMETER TensorMap weights, int width, Outputs outputs, const u16* activations,
                                             const float* factors, int token_count, int stage_count) {
    Shared& shared = get_shared<Shared>();
    const int lane = threadIdx.x % 32, warp = broadcast_lane_zero(threadIdx.x / 32);
    const int first_token = blockIdx.x * TOKENS, first_tile = blockIdx.y * WARPS, unit_count = count_padded_units(width);
    const int units_per_split = ceil_div(unit_count, DEPTH * gridDim.z) * DEPTH;
    const int first_unit = units_per_split * blockIdx.z, end_unit = min(first_unit + units_per_split, unit_count);
    if (threadIdx.x == 0) shared.ring.init(stage_count, WARPS);
    __syncthreads();

    if (warp >= WARPS) {
        if constexpr (REBALANCES) decrease_registers<40>();
        if (warp > WARPS) return wait_for_predecessor();
        auto load_weight_stage = [&](Cursor cursor, int unit) {
            Stage& stage = shared.stages[cursor.stage];
            u64& full = shared.ring.acquire(cursor, sizeof stage.activations + sizeof stage.weights);
            if (lane == 0) load_weights_bulk(stage.weights, weights, unit, first_tile, full, gridDim.x == 1);
        };
        // No kernel writes the weights, so the ring fills with them while the predecessor still runs.
#pragma unroll 1
        for (int stage = 0; stage < stage_count && first_unit + stage * DEPTH < end_unit; ++stage)
            load_weight_stage({stage, 0}, first_unit + stage * DEPTH);
        wait_for_predecessor();
        Cursor cursor;
        for (int unit = first_unit; unit < end_unit; unit += DEPTH, cursor.advance(stage_count)) {
            if (cursor.phase) load_weight_stage(cursor, unit);
            if (lane) continue;
            const u16* source = activations + ((i64)blockIdx.x * unit_count + unit) * TOKENS * 64;
            load_bulk(shared.stages[cursor.stage].activations, source, sizeof(Stage::activations), shared.ring.full[cursor.stage]);
        }
        return;
    }

    if constexpr (REBALANCES) increase_registers<232>();
    wait_for_predecessor();
    const float factor = factors[min(first_token + (int)threadIdx.x % TOKENS, token_count - 1)];
    float sums[TOKENS / 2] = {};
    Cursor cursor;
    for (int unit = first_unit; unit < end_unit; unit += DEPTH, cursor.advance(stage_count)) {
        const Stage& stage = shared.stages[cursor.stage];
        shared.ring.wait(cursor);
        Unit units[DEPTH];
        UNROLLED(d, DEPTH) units[d] = load_unit(stage.weights[warp][d], [](auto* source) { return *source; });
        u32 a[DEPTH][4][4];
        UNROLLED(d, DEPTH) {
            UNROLLED(pair, 16) a[d][pair / 4][pair % 4] = dequantize(units[d], pair);
            UNROLLED(k, 4) pin_registers(a[d][k]);
            fence_wgmma();
            UNROLLED(k, 4) wgmma_registers<false, false>(sums, a[d][k], make_descriptor(stage.activations[d]) + 2 * k);
            commit_wgmma();
        }
        wait_wgmma<0>();
        shared.ring.release(cursor);
    }
    pin_registers(sums);

    if (threadIdx.x < TOKENS) shared.factors[threadIdx.x] = factor;
    sync_named(1, 32 * WARPS);  // the factors are written, and every consumer has left the ring
    auto& fragments = (float (&)[TOKENS / 8][4])sums;
    auto is_owner = [&](int j) { return ((j + warp) & (gridDim.z - 1)) == blockIdx.z; };
    if (gridDim.z > 1) reduce_across_cluster(fragments, (float4*)shared.stages, is_owner);

    auto get_factor = [&](int token) { return shared.factors[token - first_token]; };
    run_epilogue(fragments, outputs, first_tile + warp, first_token + lane % 4 * 2, token_count, get_factor, is_owner);
    if (gridDim.z > 1) sync_cluster();  // a block's shared memory must outlive the other blocks' reads
}
