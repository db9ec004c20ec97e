// The small kernels, which treat each row by itself. blockIdx.x is the row.
#include "common.cuh"

// The input of `matvec` and `matmul`, from the rows of `x` in order or as `sources` lists them. Shared memory: 64 bytes.
KERNEL(256) prepare(const float* x, const float* gain, float epsilon, int width, const int* sources, u16* halves, float* factors) {
    wait_for_predecessor();
    const i64 row = blockIdx.x;
    x += (sources ? sources[row] : row) * width;
    const float factor = to_halves(x, gain, epsilon, width, halves + row * ceil_div(width, 64) * 64, (float*)shared_memory());
    if (threadIdx.x == 0) factors[row] = factor;
}

// (norm(x) + add) * scale, with a block for each run of `size` columns. A bias has an `add_stride` of 0.
// Shared memory: 32 bytes.
KERNEL(256) norm_add(const float* x, const float* gain, float epsilon, int size, const float* add, int add_stride, float scale, float* out) {
    wait_for_predecessor();
    const i64 first = ((i64)blockIdx.x * gridDim.y + blockIdx.y) * size, first_added = (i64)blockIdx.x * add_stride + blockIdx.y * size;
    float factor = 1;
    if (gain) {
        float squares = 0, *shares = (float*)shared_memory();
        for (int i = threadIdx.x; i < size; i += 256) squares += x[first + i] * x[first + i];
        squares = sum_across<32>(squares);
        if (threadIdx.x % 32 == 0) shares[threadIdx.x / 32] = squares;
        __syncthreads();  // every warp's share is written
        factor = rsqrtf(sum_across<8>(shares[threadIdx.x % 8]) / size + epsilon);
    }
    for (int i = threadIdx.x; i < size; i += 256)
        out[first + i] = (x[first + i] * factor * (gain ? gain[i] : 1) + (add ? add[first_added + i] : 0)) * scale;
}

// Here and in the next, a thread for each column of the result.
KERNEL(256) gate(const float* x, const float* gates, int activation, int width, float* out) {
    wait_for_predecessor();
    const i64 column = blockIdx.y * 256 + threadIdx.x, i = (i64)blockIdx.x * width + column;
    if (column < width) out[i] = activate(activation, gates[i]) * x[i];
}

// Keeps `kept` columns of each run of `run`, from `start` on.
KERNEL(256) take_columns(const float* x, int run, int start, int kept, int width, float* out) {
    wait_for_predecessor();
    const i64 column = blockIdx.y * 256 + threadIdx.x, i = (i64)blockIdx.x * width + column;
    if (column < width) out[i] = x[i / kept * run + start + i % kept];
}

// to[targets[row]] = from[sources[row]]. Without sources, row 0 is copied; without targets, the rows go in order.
KERNEL(256) copy_rows(const uint4* from, const int* sources, uint4* to, const int* targets, int length) {
    wait_for_predecessor();
    const i64 source = sources ? sources[blockIdx.x] : 0, target = targets ? targets[blockIdx.x] : blockIdx.x;
    for (int i = threadIdx.x; i < length; i += 256) to[target * length + i] = from[source * length + i];
}

// The first of the largest, as in NumPy; -1 if that is not finite. Shared memory: 8192 bytes.
KERNEL(1024) argmax(const float* logits, int width, int* out) {
    wait_for_predecessor();
    struct Best { float value; int index; } best{MINUS_INFINITY, 0}, *all = (Best*)shared_memory();
    auto consider = [&](Best other) {
        if (other.value > best.value || (other.value == best.value && other.index < best.index)) best = other;
    };
#pragma unroll 8
    for (int i = threadIdx.x; i < width; i += 1024) {
        const float logit = logits[(i64)blockIdx.x * width + i];
        consider({logit == logit ? logit : -MINUS_INFINITY, i});  // a NaN wins
    }
    for (int half = 512; half; half /= 2) {
        if (threadIdx.x >= half && threadIdx.x < 2 * half) all[threadIdx.x] = best;
        __syncthreads();
        if (threadIdx.x < half) consider(all[threadIdx.x + half]);
    }
    if (threadIdx.x == 0) out[blockIdx.x] = fabsf(best.value) < -MINUS_INFINITY ? best.index : -1;
}
