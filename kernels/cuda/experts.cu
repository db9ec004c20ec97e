// Routing for a mixture of experts. A row and one of its experts make a pair. The pairs are sorted into tasks of up to
// 16 that share an expert, so `matvec` reads that expert's weights once for all of them.
#include "common.cuh"

// A block for each row. An expert's rank is how many others beat it; NaN loses, so that every rank is taken once.
KERNEL(256) choose_experts(const float* scores, int n_experts, int n_used, int* chosen) {
    wait_for_predecessor();
    auto score = [&](int expert) { return fmaxf(scores[(i64)blockIdx.x * n_experts + expert], MINUS_INFINITY); };
    for (int mine = threadIdx.x; mine < n_experts; mine += 256) {
        int rank = 0;
        for (int other = 0; other < n_experts; ++other) rank += score(other) > score(mine) || (score(other) == score(mine) && other < mine);
        if (rank < n_used) chosen[blockIdx.x * n_used + rank] = mine;
    }
}

// One block, with a thread for each expert. Task t has the places from 16 t on; `sources` is each place's row, and
// `places` each pair's place. What is left over has a count of 0, and row 0. Shared memory: 4096 bytes.
KERNEL(1024) sort_pairs(const int* chosen, int n_pairs, int n_experts, int n_used, int n_tasks, Task* tasks,
                        int* sources, int* places) {
    wait_for_predecessor();
    const int expert = threadIdx.x;
    int *counts = (int*)shared_memory(), count = 0, first = 0;
    for (int pair = 0; pair < n_pairs && expert < n_experts; ++pair) count += chosen[pair] == expert;
    counts[expert] = count;
    for (int i = threadIdx.x; i < 16 * n_tasks; i += 1024) sources[i] = 0;
    for (int i = threadIdx.x; i < n_tasks; i += 1024) tasks[i] = Task{};
    __syncthreads();  // every count is written, and everything is cleared
    if (!count) return;
    for (int other = 0; other < expert; ++other) first += ceil_div(counts[other], 16);
    for (int i = 0; 16 * i < count; ++i) tasks[first + i] = Task{expert, min(16, count - 16 * i)};
    for (int pair = 0, place = 16 * first; pair < n_pairs; ++pair)
        if (chosen[pair] == expert) sources[place] = pair / n_used, places[pair] = place++;
}

// Adds up a row's pairs, in the order of their ranks. A thread for each column.
KERNEL(256) mix_experts(const float* scores, int n_experts, int n_used, const int* chosen, const int* places,
                        const float* scales, const float* results, int width, float* out) {
    wait_for_predecessor();
    const int column = blockIdx.y * 256 + threadIdx.x, first = blockIdx.x * n_used;
    if (column >= width) return;
    scores += (i64)blockIdx.x * n_experts;
    float sum = 0, total = 0;
    for (int pair = first; pair < first + n_used; ++pair) {
        const float weight = fast_exp2(LOG2_E * (scores[chosen[pair]] - scores[chosen[first]]));
        sum += weight * scales[chosen[pair]] * results[(i64)places[pair] * width + column], total += weight;
    }
    out[(i64)blockIdx.x * width + column] = sum / total;
}
