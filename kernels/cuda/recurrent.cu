// Gated DeltaNet's two ops. blockIdx.y is the sequence.
#include "common.cuh"

// A sequence's rows, and the slots of its state before and after them. They may be the same; -1 stands for zeros.
struct Run {
    int first_row, n_rows, state_in, state_out;
};

// A block takes 32 columns, and each of its warps every eighth row. The state is the n_taps - 1 rows before.
KERNEL(256) convolve(const Run* runs, const float* x, const float* taps, int n_taps, int width, float* states, float* out) {
    wait_for_predecessor();
    const Run run = runs[blockIdx.y];
    const int column = blockIdx.x * 32 + threadIdx.x % 32, n_kept = n_taps - 1;
    auto state = [&](int slot, int row) { return states + ((i64)slot * n_kept + row) * width + column; };
    auto input = [&](int row) {  // counted from the first that was kept
        if (row >= n_kept) return x[(i64)(run.first_row + row - n_kept) * width + column];
        return run.state_in < 0 ? 0.f : *state(run.state_in, row);
    };
    for (int row = threadIdx.x / 32; row < run.n_rows && column < width; row += 8) {
        float sum = 0;
        for (int tap = 0; tap < n_taps; ++tap) sum += taps[tap * width + column] * input(row + tap);
        out[(i64)(run.first_row + row) * width + column] = activate(SILU, sum);
    }
    __syncthreads();  // the old state is read
    if (threadIdx.x < 32 && column < width)
        for (int row = 0; row < n_kept; ++row) *state(run.state_out, row) = input(run.n_rows + row);
}

// Each column of a head's memory evolves by itself, so a warp takes one through all the tokens. The state is
// [value column][size]. Shared memory: a float for each of `size`, of which each lane uses only its own.
KERNEL(32) delta_rule(const Run* runs, const float* q, const float* k, const float* v, const float* alpha, const float* beta,
                      const float* rates, int size, int key_width, float* states, float* out) {
    wait_for_predecessor();
    const Run run = runs[blockIdx.y];
    const int column = blockIdx.x, width = gridDim.x, head = column / size;
    float* memory = (float*)shared_memory();
    auto state = [&](int slot) { return states + ((i64)slot * width + column) * size; };
    for (int i = threadIdx.x; i < size; i += 32) memory[i] = run.state_in < 0 ? 0 : state(run.state_in)[i];
    for (i64 row = run.first_row; row < run.first_row + run.n_rows; ++row) {
        const i64 key = row * key_width + head * size % key_width, gate = row * (width / size) + head;
        const float softplus = fmaxf(alpha[gate], 0) + log1pf(fast_exp2(-LOG2_E * fabsf(alpha[gate])));
        const float fade = fast_exp2(LOG2_E * rates[head] * softplus);
        float recalled = 0, answer = 0;
        for (int i = threadIdx.x; i < size; i += 32) recalled += k[key + i] * (memory[i] *= fade);
        const float correction = (v[row * width + column] - sum_across<32>(recalled)) * sigmoid(beta[gate]);
        for (int i = threadIdx.x; i < size; i += 32) answer += q[key + i] * (memory[i] += k[key + i] * correction);
        answer = sum_across<32>(answer);
        if (threadIdx.x == 0) out[row * width + column] = answer;
    }
    for (int i = threadIdx.x; i < size; i += 32) state(run.state_out)[i] = memory[i];
}
