// Kernels that examine the GPU itself.
#include "common.cuh"

// Runs each primitive once on a warp, for `workbench gpu-check` to compare with what the other kernels assume.
// `in` is 8 words for each lane and `out` is 32; `workbench/gpu/primitives.py` names them. Shared memory: 1024 bytes.
KERNEL(32) probe(const u32* in, u32* out) {
    prefetch_weights(in);
    wait_for_predecessor();
    in += 8 * threadIdx.x, out += 32 * threadIdx.x;
    uint4* rows = (uint4*)shared_memory() + threadIdx.x;
    copy_async(rows, in, true), copy_async(rows + 32, in, false);
    copy_commit(), copy_wait<0>();
    __syncthreads();
    const uint4 words = load_weights((const uint4*)in);
    u32 plain[4], transposed[4], a[4] = {words.x, words.y, words.z, words.w};
    load_matrices<false>(plain, (u16*)rows), load_matrices<true>(transposed, (u16*)rows);
    float half[4] = {}, brain[4] = {};
    mma<false>(half, a, in[4], in[5]), mma<true>(brain, a, in[4], in[5]);
    UNROLLED(i, 4) {
        out[i] = plain[i], out[4 + i] = transposed[i];
        out[8 + i] = __float_as_uint(half[i]), out[12 + i] = __float_as_uint(brain[i]);
        out[16 + i] = ((u32*)(rows + 32))[i];
    }
    const float x = __uint_as_float(in[6]), y = __uint_as_float(load_weights(in + 7));
    out[20] = pack<false>(x, y), out[21] = pack<true>(x, y);
    out[22] = subtract_pairs(a[0], a[1]), out[23] = multiply_add_pairs(a[0], a[1], a[2]), out[24] = mask_into(a[0], a[1], a[2]);
    out[25] = __float_as_uint(half_to_float(a[0])), out[26] = __float_as_uint(fast_exp2(x));
    out[27] = __float_as_uint(from_lane_xor(x, 5)), out[28] = __byte_perm(a[0], 0, 0x3232);
    out[29] = transpose_matrix(a[0]);
}

// The bandwidth. `data` is a whole number of rounds of the grid; the result is stored so that the loads must happen.
KERNEL(256) read_memory(const uint4* data, int n_rounds, u32* out) {
    wait_for_predecessor();
    const i64 mine = blockIdx.x * 256 + threadIdx.x;
    u32 sum = 0;
#pragma unroll 8
    for (int round = 0; round < n_rounds; ++round) {
        const uint4 v = load_weights(data + (i64)round * gridDim.x * 256 + mine);
        sum += v.x + v.y + v.z + v.w;
    }
    out[mine] = sum;
}

// The peak of the tensor cores: each warp does 8 independent mma a round.
KERNEL(256) multiply_registers(int n_rounds, float* out) {
    wait_for_predecessor();
    const u32 pair = pack(threadIdx.x / 256.f, -0.3f), a[4] = {pair, pair, pair, pair};
    float sums[8][4] = {}, total = 0;
    for (int round = 0; round < n_rounds; ++round) UNROLLED(i, 8) mma(sums[i], a, pair + i, pair);
    UNROLLED(i, 8) total += sums[i][0] + sums[i][1] + sums[i][2] + sums[i][3];
    out[blockIdx.x * 256 + threadIdx.x] = total;
}
