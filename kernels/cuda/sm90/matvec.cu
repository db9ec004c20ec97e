// One token times a quantized matrix, with RMSNorm fused. Constants: those of weights.cuh, WARPS (consumers) and
// WARP_UNITS (for each warp in a stage).
//
// One block for each multiprocessor streams its tiles through a ring in shared memory. Two blocks fit, so under
// dependent launch the next matvec fills its ring while this one runs.
//
// Dequantizing every weight would be slower than Hopper's memory. Instead the raw quants, which are valid subnormal
// f16 numbers, go to the tensor cores, and the scales are applied to the sums. One token leaves the 8 columns of `b`
// free: lane t's activations go in column 2t and all else is zero, so each lane gets back the dot product of its own
// 16 quants, which share a scale. A warp keeps the activations of its units in registers while the tiles pass.
#include "epilogue.cuh"
#include "sm90/pipeline.cuh"
#include "weights.cuh"

constexpr int THREADS = 32 * WARPS, STAGE_UNITS = WARPS * WARP_UNITS, BATCH_TILES = 16;

// 16 activations, as f16 after a scaling that rules out overflow.
struct Segment {
    uint4 halves[2];
    float factor, sum;  // the factor undoes the scaling
};

struct Shared {
    Ring ring;
    Segment segments[WARPS][WARP_UNITS][4];
    float partial_sums[BATCH_TILES][WARPS][16], square_sums[WARPS][32];
    alignas(128) u32 stages[1][STAGE_UNITS][UNIT_WORDS];  // the launch sets their number
};

// 8 adjacent inputs and their norm weights.
struct Inputs {
    float4 x[2], gain[2];

    INLINE Inputs(const float* row, const float* gains, int column, int width) {
        UNROLLED(i, 2) {
            const bool exists = column + 4 * i < width;
            x[i] = exists ? *(const float4*)(row + column + 4 * i) : float4{};
            gain[i] = exists && gains ? *(const float4*)(gains + column + 4 * i) : float4{1, 1, 1, 1};
        }
    }

    // Two adjacent lanes write one segment. Returns the sum of this lane's squared inputs.
    INLINE float write(Segment* segment) const {
        float values[8], square_sum = 0, max_value = 1e-30f, sum = 0;
        UNROLLED(i, 8) {
            const float input = ((const float*)x)[i];
            square_sum += input * input;
            values[i] = input * ((const float*)gain)[i];
            max_value = fmaxf(max_value, fabsf(values[i]));
        }
        max_value = max_across<2>(max_value);
        const float scale = __fdividef(1024, max_value), factor = max_value / 1024;
        u32 pairs[4];
        UNROLLED(i, 4) {
            pairs[i] = pack(values[2 * i] * scale, values[2 * i + 1] * scale);
            sum += half_to_float(pairs[i]) + half_to_float(pairs[i] >> 16);  // as rounded, so that ZERO cancels exactly
        }
        sum = sum_across<2>(sum);
        if (segment) {
            segment->halves[threadIdx.x % 2] = uint4{pairs[0], pairs[1], pairs[2], pairs[3]};
            segment->factor = factor * (QUANTIZED ? 1 << 24 : 1);  // a subnormal's last bit is worth 2^-24
            segment->sum = sum * factor;
        }
        return square_sum;
    }
};

// Adds a lane's 16 columns of a unit's rows g and g + 8 to `totals`.
INLINE void accumulate_unit(float (&totals)[2], const Unit& unit, const Segment& segment, bool exists) {
    const u32* b = (const u32*)segment.halves;
    float dots[4] = {};
    UNROLLED(k, 4) {
        u32 a[4];
        UNROLLED(i, 4) a[i] = QUANTIZED ? extract_quants(unit, 4 * k + i, 0) : dequantize(unit, 4 * k + i);
        mma(dots, a, b[2 * k], b[2 * k + 1]);
    }
    UNROLLED(h, 2) {
        float total = totals[h];
        if (QUANTIZED) {
            const float dot = dots[2 * h] * (1.f / (1 << get_quant_shift(h)));
            total += half_to_float(unit.scales >> 16 * h) * (dot * segment.factor - ZERO * segment.sum);
            if (HAS_OFFSET) total += half_to_float(unit.offsets >> 16 * h) * segment.sum;
        } else total += dots[2 * h] * segment.factor;
        totals[h] = exists ? total : totals[h];
    }
}

// The next matvec's matrix. Memory would idle between the two kernels, so each block prefetches into L2 the end of
// its counterpart's tiles: at most `max_bytes`, and none of the `ring_bytes` that the counterpart loads early itself.
struct NextMatrix {
    const u8* weights;
    i64 tile_count, tile_bytes, ring_bytes, max_bytes;

    INLINE void prefetch() const {
        const i64 start = (int)tile_count * blockIdx.x / gridDim.x * tile_bytes, end = (int)tile_count * (blockIdx.x + 1) / gridDim.x * tile_bytes;
        const int byte_count = min((int)(end - start - ring_bytes), (int)max_bytes);
#pragma unroll 1
        for (int i = threadIdx.x % 32 + 1; i <= byte_count / 4096; i += 32) prefetch_weights_bulk(weights + end - 4096 * i, 4096);
    }
};

KERNEL(THREADS + 32, 2) matvec_sm90(const u32* weights, int tile_count, int width, Outputs outputs, const float* x, const float* gain,
                                    float epsilon, int stage_count, NextMatrix next) {
    Shared& shared = get_shared<Shared>();
    const int lane = threadIdx.x % 32, warp = broadcast_lane_zero(threadIdx.x / 32), unit_count = ceil_div(width, 64);
    const int first_tile = tile_count * blockIdx.x / gridDim.x, end_tile = tile_count * (blockIdx.x + 1) / gridDim.x;
    if (threadIdx.x == 0) shared.ring.init(stage_count, WARPS);
    __syncthreads();
    Cursor cursor;

    if (warp == WARPS) {
#pragma unroll 1
        for (int i = 32 * lane; gain && i < width; i += 32 * 32) prefetch_weights(gain + i);
        for (int batch = first_tile; batch < end_tile; batch += BATCH_TILES) {
            for (int unit = 0; unit < unit_count; unit += STAGE_UNITS) {
                const int byte_count = min(STAGE_UNITS, unit_count - unit) * 4 * UNIT_WORDS;
#pragma unroll 1
                for (int tile = batch; tile < min(batch + BATCH_TILES, end_tile); ++tile, cursor.advance(stage_count)) {
                    if (cursor.phase == 1 && cursor.stage == 0) wait_for_predecessor();  // the ring is full
                    u64& full = shared.ring.acquire(cursor, byte_count);
                    const u32* source = weights + ((i64)tile * unit_count + unit) * UNIT_WORDS;
                    if (lane == 0) load_weights_bulk(shared.stages[cursor.stage], source, byte_count, full, true);
                }
            }
        }
        next.prefetch();
        return wait_for_predecessor();
    }

    wait_for_predecessor();
    // Unit i of a warp is unit i * WARPS + warp of the stage. Eight lanes convert the inputs of each.
    const bool converts = lane / 8 < WARP_UNITS;
    const int my_column = converts ? (lane / 8 * WARPS + warp) * 64 + lane % 8 * 8 : width;
    for (int batch = first_tile; batch < end_tile; batch += BATCH_TILES) {
        const int batch_size = min(BATCH_TILES, end_tile - batch);
        shared.square_sums[warp][lane] = 0;  // not a register: there is none to spare
        Inputs inputs(x, gain, my_column, width);
        for (int unit = 0; unit < unit_count; unit += STAGE_UNITS) {
            shared.square_sums[warp][lane] += inputs.write(converts ? shared.segments[warp][lane / 8] + lane % 8 / 2 : nullptr);
            inputs = Inputs(x, gain, my_column + (unit + STAGE_UNITS) * 64, width);
            __syncwarp();  // the segments are written
            Segment segments[WARP_UNITS];
            UNROLLED(i, WARP_UNITS) {
                segments[i] = shared.segments[warp][i][lane % 4];
                if (lane / 4 != lane % 4 * 2) UNROLLED(half, 2) segments[i].halves[half] = uint4{};
            }
            for (int tile = 0; tile < batch_size; ++tile, cursor.advance(stage_count)) {
                shared.ring.wait(cursor);
                Unit units[WARP_UNITS];
                UNROLLED(i, WARP_UNITS) units[i] = load_unit(shared.stages[cursor.stage][i * WARPS + warp], [](auto* source) { return *source; });
                float totals[2] = {};
                UNROLLED(i, WARP_UNITS) accumulate_unit(totals, units[i], segments[i], unit + i * WARPS + warp < unit_count);
                shared.ring.release(cursor);
                // Even lanes collect row g, and odd lanes row g + 8.
                float total = (lane % 2 ? totals[1] : totals[0]) + from_lane_xor(lane % 2 ? totals[0] : totals[1], 1);
                total += from_lane_xor(total, 2);
                float& partial_sum = shared.partial_sums[tile][warp][lane % 2 * 8 + lane / 4];
                if (lane % 4 < 2) partial_sum = unit ? partial_sum + total : total;
            }
        }
        sync_named(1, THREADS);  // every warp's sums are written

        float square_sum = 0;
        UNROLLED(w, WARPS) square_sum += shared.square_sums[w][lane];
        const float factor = gain ? rsqrtf(__fdividef(sum_across<32>(square_sum), width) + epsilon) : 1;
        for (int tile = warp; tile < batch_size; tile += WARPS) {
            float sums[1][4] = {};
            UNROLLED(w, WARPS) UNROLLED(h, 2) sums[0][2 * h] += shared.partial_sums[tile][w][8 * h + lane / 4];
            run_epilogue(sums, outputs, batch + tile, lane % 4 * 2, 1, [&](int) { return factor; });
        }
        if (batch + BATCH_TILES < end_tile) sync_named(1, THREADS);  // and read, before the next batch replaces them
    }
}
