// Attention for one query of each sequence. Constants: HEAD (64 or 128) and BRAIN (bf16, not f16).
//
// K and V go from memory straight to registers, 16 keys for each warp at a time. They are the tensor cores' 16-row
// operand, and up to 8 heads of a group are the 8 columns. A block's 8 warps merge their online softmax states in
// shared memory, so a short sequence needs no `combine`. For a model, the block also applies RoPE and stores the new
// key and value, which makes the whole of attention one launch. The grid is (head blocks x splits, kv heads, sequences).
#include "attention_batch.cuh"
#include "rope.cuh"

constexpr int WARPS = 8, THREADS = 32 * WARPS, BLOCK_HEADS = 8, PANELS = HEAD / 64;

// The outputs of the QKV matmul, as [row][head][HEAD]. If `q` is null, the queries and the cache are ready;
// if `k` is null, the layer reads another layer's cache. The output may reuse one of these buffers: a block then
// overwrites only heads that it alone has read.
struct Projections {
    const float *q, *k, *v;
    Rope rope;
};

struct Shared {
    alignas(16) u16 queries[BLOCK_HEADS][HEAD];
    alignas(16) float outputs[WARPS][BLOCK_HEADS][HEAD + 4];
    float2 max_and_sum[WARPS][BLOCK_HEADS];
};

// `scale` includes log2(e). The query attends to itself and to the `window_left` keys before it.
KERNEL(THREADS, 2) attend_decode(Batch batch, Array q, Array k, Array v, int window_left, float scale, Projections projections) {
    wait_for_predecessor();
    Shared& shared = *(Shared*)shared_memory();
    const Span span = batch.span();
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, group = batch.group, split_count = batch.n_splits;
    const int split = blockIdx.x % split_count, first_row = blockIdx.x / split_count * BLOCK_HEADS;
    const int row_count = min(BLOCK_HEADS, group - first_row), first_head = blockIdx.y * group + first_row;

    const int lowest_key = max(span.n_keys - 1 - window_left, 0), aligned_start = lowest_key / 16 * 16;
    const int keys_per_split = ceil_div(span.n_keys - aligned_start, 16 * split_count) * 16;
    const int start = aligned_start + split * keys_per_split, end = min(start + keys_per_split, span.n_keys);
    auto load_outer_index = [&](int key) { return batch.pages && key < end ? batch.pages[span.first_page + key / PAGE] : (int)blockIdx.z; };
    auto locate = [&](const Array& array, int outer, int key) {
        return array.at + outer * array.outer + blockIdx.y * array.head + (batch.pages ? key % PAGE : key) * array.token;
    };
    int outer = load_outer_index(start + 16 * warp);

    // A thread takes one element of every (THREADS / HEAD)th head.
    constexpr int ROW_STEP = THREADS / HEAD;
    const int element = threadIdx.x % HEAD, my_row = threadIdx.x / HEAD;
    if (projections.q) {
        const Rope& rope = projections.rope;
        const bool rotates = rope.is_rotated(element), is_key = my_row == 0;
        const bool stores = projections.k && start < end && end == span.n_keys && my_row < 2;
        const int last_page = load_outer_index(span.n_keys - 1);
        const float* queries = projections.q + ((i64)span.first_row * gridDim.y * group + first_head) * HEAD;
        const float* new_head = (is_key ? projections.k : projections.v) + ((i64)span.first_row * gridDim.y + blockIdx.y) * HEAD;
        const float2 new_pair = stores ? rope.load_pair(new_head, element, rotates && is_key) : float2{};
        float2 pairs[BLOCK_HEADS / ROW_STEP];
        UNROLLED(i, BLOCK_HEADS / ROW_STEP) pairs[i] = rope.load_pair(queries + min(my_row + i * ROW_STEP, row_count - 1) * HEAD, element, rotates);
        const float2 rotation = rotates ? rope.compute_rotation(span.n_keys - 1, rope.get_pair(element)) : float2{1, 0};
        UNROLLED(i, BLOCK_HEADS / ROW_STEP) shared.queries[my_row + i * ROW_STEP][element] = pack(rotate(pairs[i], rotation), 0);
        if (stores) {
            const u16* slot = is_key ? locate(k, last_page, span.n_keys - 1) : locate(v, last_page, span.n_keys - 1);
            ((u16*)slot)[element] = pack(is_key ? rotate(new_pair, rotation) : new_pair.x, 0);
        }
    } else {
        const u16* queries = q.at + blockIdx.z * q.outer + span.first_row * q.token + element;
        UNROLLED(i, BLOCK_HEADS / ROW_STEP) {
            const int row = my_row + i * ROW_STEP;
            shared.queries[row][element] = queries[(first_head + min(row, row_count - 1)) * q.head];
        }
    }
    __syncthreads();  // the queries and the new key and value are written

    // Lane 4g + t holds the scores of keys g and g + 8, and dimensions 8g to 8g + 7 of each 64, for heads 2t and 2t + 1.
    const int g = lane / 4, t = lane % 4;
    float output[PANELS][4][4] = {}, row_max[2] = {-3e38f, -3e38f}, row_sum[2] = {};
    for (int first_key = start + 16 * warp; first_key < end; first_key += 16 * WARPS) {
        // A masked key is replaced by a visible one, since an unused slot may hold NaN.
        auto clamp_key = [&](int index) { return min(max(first_key + index, lowest_key), end - 1); };
        uint4 keys[2][HEAD / 32], values[4][PANELS];
        UNROLLED(h, 2) UNROLLED(i, HEAD / 32) keys[h][i] = load_streaming((const uint4*)locate(k, outer, clamp_key(g + 8 * h)) + 4 * i + t);
        UNROLLED(j, 4) UNROLLED(p, PANELS) values[j][p] = load_streaming((const uint4*)locate(v, outer, clamp_key(2 * t + j % 2 + j / 2 * 8)) + 8 * p + g);
        outer = load_outer_index(first_key + 16 * WARPS);

        float scores[4] = {};
        UNROLLED(i, HEAD / 32) {
            const uint4 top = keys[0][i], bottom = keys[1][i], query = ((const uint4*)shared.queries[g])[4 * i + t];
            mma<BRAIN>(scores, {top.x, bottom.x, top.y, bottom.y}, query.x, query.y);
            mma<BRAIN>(scores, {top.z, bottom.z, top.w, bottom.w}, query.z, query.w);
        }
        UNROLLED(i, 4) scores[i] = clamp_key(g + i / 2 * 8) == first_key + g + i / 2 * 8 ? scores[i] * scale : MINUS_INFINITY;
        UNROLLED(n, 2) {
            const float new_max = fmaxf(row_max[n], max_across<32, 4>(fmaxf(scores[n], scores[2 + n])));
            const float rescale = fast_exp2(row_max[n] - new_max);
            row_max[n] = new_max;
            UNROLLED(h, 2) scores[2 * h + n] = fast_exp2(scores[2 * h + n] - new_max);
            row_sum[n] = row_sum[n] * rescale + scores[n] + scores[2 + n];
            UNROLLED(p, PANELS) UNROLLED(w, 4) UNROLLED(h, 2) output[p][w][2 * h + n] *= rescale;
        }
        const u32 low_keys = transpose_matrix(pack<BRAIN>(scores[0], scores[1]));
        const u32 high_keys = transpose_matrix(pack<BRAIN>(scores[2], scores[3]));
        UNROLLED(p, PANELS) UNROLLED(w, 4) {
            u32 a[4];  // each is one dimension of two keys
            UNROLLED(i, 4) a[i] = __byte_perm(((const u32*)&values[i / 2 * 2][p])[w], ((const u32*)&values[i / 2 * 2 + 1][p])[w], i % 2 ? 0x7632 : 0x5410);
            mma<BRAIN>(output[p][w], a, low_keys, high_keys);
        }
    }

    UNROLLED(n, 2) {
        const float sum = sum_across<32, 4>(row_sum[n]);
        if (2 * t + n >= row_count) continue;
        if (g == 0) shared.max_and_sum[warp][2 * t + n] = float2{row_max[n], sum};
        float2* row = (float2*)shared.outputs[warp][2 * t + n];
        UNROLLED(p, PANELS) UNROLLED(w, 4) row[32 * p + 4 * g + w] = float2{output[p][w][n], output[p][w][2 + n]};
    }
    __syncthreads();  // every warp's state is written
    for (int i = threadIdx.x; i < row_count * HEAD / 2; i += THREADS) {
        const int row = i / (HEAD / 2), pair = i % (HEAD / 2);
        SoftmaxState state;
        UNROLLED(w, WARPS) state.merge(shared.max_and_sum[w][row], ((const float2*)shared.outputs[w][row])[pair]);
        if (split_count == 1) {
            state.store(batch, batch.out_index(span, first_row + row) + 2 * pair);
            continue;
        }
        float2* partial = (float2*)batch.partial(first_row + row, split);
        partial[pair] = state.output;
        if (pair == 0) partial[HEAD / 2] = float2{state.row_max, state.row_sum};
    }
}
