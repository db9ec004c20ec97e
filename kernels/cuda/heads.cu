// Kernels for heads of any size, with a block for each head of each row.
#include "cache.cuh"
#include "rope.cuh"

// The Hadamard rotation of a warp's 32 numbers, which spreads an outlier over its block before that is quantized. It
// is its own inverse, and keeps dot products: so queries are rotated to meet the keys, and results are rotated back.
INLINE float spread(float x, const Cached& cached) {
    if (cached.bits == 16) return x;
    UNROLLED(i, 5) x = from_lane_xor(x, 1 << i) + (threadIdx.x >> i & 1 ? -x : x);
    return x * 0.17677669529663687f;  // 1 / sqrt(32)
}

// A block takes one row, whose sines and cosines it computes once, and a warp takes a head at a time. Heads are
// numbered queries first, then any keys, then values. Queries are left as f16 in `out` and, for a quantized cache,
// whose heads are padded to whole blocks, also in `to_meet_keys`. Shared memory: 8 bytes for each rotated pair.
KERNEL(256) rope_store(const float* q, const float* k, const float* v, int n_query, int n_kv, int key_size, int value_size,
                       const int* positions, Rope rope, u16* out, u16* to_meet_keys, const int* slots, Cached keys, Cached values) {
    wait_for_predecessor();
    const int head_count = n_query + (slots ? 2 * n_kv : 0);
    const int slot = slots ? slots[blockIdx.x] : 0;
    float2* rotations = (float2*)shared_memory();
    for (int pair = threadIdx.x; pair < rope.n_pairs; pair += 256) rotations[pair] = rope.compute_rotation(positions[blockIdx.x], pair);
    __syncthreads();  // every rotation is written

    for (int number = blockIdx.y * 8 + threadIdx.x / 32; number < head_count; number += 8 * gridDim.y) {
        const bool is_query = number < n_query, is_value = number >= n_query + n_kv;
        const Cached cached = is_value ? values : keys;
        const int head = is_query ? number : number - n_query - is_value * n_kv;
        const int size = is_value ? value_size : key_size, padded_size = cached.size;
        const i64 index = (i64)blockIdx.x * (is_query ? n_query : n_kv) + head;
        const float* source = (is_query ? q : is_value ? v : k) + index * size;

        for (int first = threadIdx.x % 32; first < padded_size; first += 128) {
            // All loads come before any store, which they would otherwise wait for.
            float elements[4];
            UNROLLED(j, 4) {
                const int i = first + 32 * j;
                const bool rotates = !is_value && rope.is_rotated(i);
                const float2 rotation = rotates ? rotations[rope.get_pair(i)] : float2{1, 0};
                elements[j] = i < size ? rotate(rope.load_pair(source, i, rotates), rotation) : 0;
            }
            UNROLLED(j, 4) {
                const int i = first + 32 * j;
                if (i >= padded_size) break;
                if (is_query && i < size) out[index * size + i] = pack(elements[j], 0);
                const float x = spread(elements[j], cached);
                if (!is_query) cached.write(cached.head(slot / PAGE, head), slot % PAGE * padded_size + i, x);
                else if (to_meet_keys) to_meet_keys[index * padded_size + i] = pack(x, 0);
            }
        }
    }
}

// What attention found in a quantized cache, rotated back and without the padding.
KERNEL(32) restore_heads(const float* found, Cached values, int size, float* out) {
    wait_for_predecessor();
    const i64 index = (i64)blockIdx.x * gridDim.y + blockIdx.y;
    for (int i = threadIdx.x; i < values.size; i += 32) {
        const float x = spread(found[index * values.size + i], values);
        if (i < size) out[index * size + i] = x;
    }
}

// Some slots of the cache as plain f16, for those who look inside.
KERNEL(32) read_cache(const int* slots, Cached cached, int size, u16* out) {
    wait_for_predecessor();
    const int slot = slots[blockIdx.x];
    for (int i = threadIdx.x; i < cached.size; i += 32) {
        const float x = spread(cached.read(cached.head(slot / PAGE, blockIdx.y), slot % PAGE * cached.size + i), cached);
        if (i < size) out[((i64)blockIdx.x * gridDim.y + blockIdx.y) * size + i] = pack(x, 0);
    }
}

// Attention without tensor cores, and with no sharing between rows or heads: for flash_attn=False, and for head sizes
// that attention.cu lacks. Keys come 256 at a time. `scale` includes log2(e).
// The grid is (queries, heads, sequences). Shared memory: 2048 bytes, then a float for each number of a value.
KERNEL(256) attend_plainly(const Span* spans, const int* pages, const u16* q, Cached keys, Cached values, int group,
                           int behind, float scale, float* out) {
    wait_for_predecessor();
    const Span span = spans[blockIdx.z];
    if (blockIdx.x >= span.n_queries) return;
    const i64 index = (i64)(span.first_row + blockIdx.x) * gridDim.y + blockIdx.y;
    const int end = span.n_keys - span.n_queries + blockIdx.x + 1, key_size = keys.size, value_size = values.size;
    auto head_of = [&](const Cached& cached, int key) { return cached.head(pages[span.first_page + key / PAGE], blockIdx.y / group); };
    float *scores = (float*)shared_memory(), *weights = scores + 256, *sums = weights + 256, peak = MINUS_INFINITY, total = 0;
    for (int d = threadIdx.x; d < value_size; d += 256) sums[d] = 0;

    for (int first = max(end - 1 - behind, 0); first < end; first += 256) {
        const int key = min(first + (int)threadIdx.x, end - 1), count = min(256, end - first);
        const u8* head = head_of(keys, key);
        float score = 0, most = peak;
        for (int d = 0; d < key_size; ++d) score += half_to_float(q[index * key_size + d]) * keys.read(head, key % PAGE * key_size + d);
        scores[threadIdx.x] = score *= scale;
        __syncthreads();  // every score is written, and the last round's weights are read
        for (int j = 0; j < count; ++j) most = fmaxf(most, scores[j]);
        weights[threadIdx.x] = fast_exp2(score - most);
        __syncthreads();  // every weight is written, and the scores are read
        const float fade = fast_exp2(peak - most);
        peak = most, total *= fade;
        for (int j = 0; j < count; ++j) total += weights[j];
        for (int d = threadIdx.x; d < value_size; d += 256) {
            float sum = sums[d] * fade;
            for (int j = 0; j < count; ++j) sum += weights[j] * values.read(head_of(values, first + j), (first + j) % PAGE * value_size + d);
            sums[d] = sum;
        }
    }
    for (int d = threadIdx.x; d < value_size; d += 256) out[index * value_size + d] = sums[d] / total;
}
