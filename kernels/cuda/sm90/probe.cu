// Measures the peak of Hopper's tensor cores, which mma.sync does not reach.
#include "sm90/pipeline.cuh"

// Each warpgroup issues 8 wgmma of 64 x 128 x 16 a round. Shared memory: 16,384 bytes.
KERNEL(256) multiply_wgmma(int round_count, float* out) {
    wait_for_predecessor();
    auto& b = get_shared<u32[128 * 32]>();
    const u32 pair = pack(threadIdx.x / 256.f, -0.3f), a[4] = {pair, pair, pair, pair};
    for (int i = threadIdx.x; i < 128 * 32; i += 256) b[i] = pair;
    fence_async_proxy();
    __syncthreads();
    float sums[64] = {}, total = 0;
    for (int round = 0; round < round_count; ++round) {
        fence_wgmma();
        UNROLLED(i, 8) wgmma_registers<false, false>(sums, a, make_descriptor(b) + i % 4 * 2);
        commit_wgmma();
        wait_wgmma<0>();
    }
    pin_registers(sums);
    UNROLLED(i, 64) total += sums[i];
    out[blockIdx.x * 256 + threadIdx.x] = total;
}
