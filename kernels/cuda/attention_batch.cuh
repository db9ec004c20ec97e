// The inputs and outputs of the attention kernels that split their keys, and the merge of the splits.
#pragma once
#include "cache.cuh"

struct Array {
    const u16* at;
    i64 outer, token, head;  // strides; `outer` steps from one sequence to the next or, in a cache, one page
};

// Sequences have their own `spans` and `pages`, or else are alike and contiguous. `out` is [row][head][HEAD].
struct Batch {
    const Span* spans;
    const int* pages;
    i64 most_queries, n_keys, group, n_splits;
    float* partials;  // for each row and split: the weighted sum of values, the maximum, the sum of weights
    void* out;
    i64 out_is_f32;

    INLINE Span span() const { return spans ? spans[blockIdx.z] : Span{0, (int)most_queries, (int)n_keys, 0}; }

    INLINE float* partial(int row, int split) const {
        return partials + (((blockIdx.z * gridDim.y + blockIdx.y) * most_queries * group + row) * n_splits + split) * (HEAD + 2);
    }

    INLINE i64 out_index(const Span& span, int row) const {
        const i64 token = (spans ? span.first_row : blockIdx.z * most_queries) + row / (int)group;
        return ((token * gridDim.y + blockIdx.y) * group + row % (int)group) * HEAD;
    }

    INLINE void store(i64 index, float a, float b) const {
        if (out_is_f32) *(float2*)((float*)out + index) = float2{a, b};
        else *(u32*)((u16*)out + index) = pack<BRAIN>(a, b);
    }
};

// The online softmax over disjoint sets of keys, for two adjacent dimensions of the output.
struct SoftmaxState {
    float row_max = -3e38f, row_sum = 0;
    float2 output = {};

    INLINE void merge(float2 other_max_and_sum, float2 other_output) {
        const float new_max = fmaxf(row_max, other_max_and_sum.x);
        const float rescale = fast_exp2(row_max - new_max);
        const float weight = fast_exp2(other_max_and_sum.x - new_max);
        row_max = new_max;
        row_sum = row_sum * rescale + other_max_and_sum.y * weight;
        output = float2{output.x * rescale + other_output.x * weight, output.y * rescale + other_output.y * weight};
    }

    INLINE void store(const Batch& batch, i64 index) const {
        const float inverse = row_sum == 0 ? 0 : __fdividef(1, row_sum);
        batch.store(index, output.x * inverse, output.y * inverse);
    }
};

// The grid is (rows, kv heads, sequences), with a thread for each pair of dimensions.
KERNEL(HEAD / 2) combine(Batch batch) {
    wait_for_predecessor();
    const Span span = batch.span();
    if (blockIdx.x >= span.n_queries * batch.group) return;
    SoftmaxState state;
#pragma unroll 8
    for (int split = 0; split < (int)batch.n_splits; ++split) {
        const float2* partial = (const float2*)batch.partial(blockIdx.x, split);
        state.merge(partial[HEAD / 2], partial[threadIdx.x]);
    }
    state.store(batch, batch.out_index(span, blockIdx.x) + 2 * threadIdx.x);
}
