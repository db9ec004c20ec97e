// Flash attention on tensor cores. Constants: HEAD (size), BRAIN (bf16, not f16), K_BITS and V_BITS (of the cache),
// WARPS, TILES, KEYS, SLOTS.
//
// A block takes ROWS query rows of one kv head, where a row is a (token, head of the group) pair: the heads of a group
// share every read of K and V. It walks the keys KEYS at a time. The scores stay in registers, and the softmax keeps a
// running maximum and sum, so the score matrix never exists. Tiles of K and V alternate through a ring of SLOTS in
// shared memory, the later ones arriving while the tensor cores work. A quantized tile arrives as it is stored, and
// becomes f16 in one more tile of shared memory.
//
// Prefill uses 4 warps of TILES x 16 rows. Decoding is the same code with one warp of 16 rows. Few rows would leave most
// of the GPU idle, so the keys are then split among `n_splits` blocks, and `combine` merges what they found.
// The grid is (row tiles x splits, kv heads, sequences).
#include "attention_batch.cuh"

constexpr int SLICES = HEAD > 256 ? 2 : 1, WIDTH = HEAD / SLICES;  // two warps share outputs too wide for one's registers
constexpr int THREADS = 32 * WARPS, ROWS = 16 * TILES * WARPS / SLICES;
constexpr int PITCH = HEAD + 8;  // an odd number of 16-byte chunks, so that 8 rows fall in 8 different sets of banks
constexpr int LANES = HEAD % 64 == 0 ? 8 : HEAD % 32 == 0 ? 4 : 2;  // how many threads copy one row
constexpr int PASS = THREADS / LANES;                               // and how many rows are copied at once
constexpr int MOST_BITS = K_BITS > V_BITS ? K_BITS : V_BITS;
constexpr int SLOT = MOST_BITS == 16 ? KEYS * PITCH : KEYS / PAGE * head_bytes(MOST_BITS, HEAD) / 2;

// A row that is not valid becomes zeros. Masking its scores is not enough: a weight of 0 times a stray NaN is NaN.
INLINE void copy_row(u16* to, const u16* from, bool valid) {
    const int first = threadIdx.x % LANES * 8;
    UNROLLED(i, HEAD / 8 / LANES) copy_async(to + first + i * LANES * 8, from + first + i * LANES * 8, valid);
}

template <int BITS>
INLINE const u16* as_halves(const u16* stored, u16* tile, int n_valid) {
    if constexpr (BITS == 16) return stored;
    else {
#pragma unroll 2
        for (int i = 8 * threadIdx.x; i < KEYS * HEAD; i += 8 * THREADS) {
            const uint4 eight = read_eight<BITS, HEAD>((const u8*)stored + i / (PAGE * HEAD) * head_bytes(BITS, HEAD), i % (PAGE * HEAD));
            *(uint4*)(tile + i / HEAD * PITCH + i % HEAD) = i / HEAD < n_valid ? eight : uint4{};
        }
        __syncthreads();  // the whole tile is f16
        return tile;
    }
}

// A query at position p sees the keys from p - behind to p + ahead. `scale` includes log2(e).
KERNEL(THREADS) attend(Batch batch, Array q, Array k, Array v, int behind, int ahead, float scale) {
    wait_for_predecessor();
    const Span span = batch.span();
    const int lane = threadIdx.x % 32, group = batch.group, n_splits = batch.n_splits, split = blockIdx.x % n_splits;
    const int first_row = (gridDim.x - 1 - blockIdx.x) / n_splits * ROWS;  // the last rows see most keys, so go first
    const int n_rows = span.n_queries * group, my_row = threadIdx.x / 32 / SLICES * 16 * TILES;
    const int my_column = threadIdx.x / 32 % SLICES * WIDTH;
    if (first_row >= n_rows) return;

    auto position = [&](int row) { return min(first_row + row, n_rows - 1) / group + span.n_keys - span.n_queries; };
    const int earliest = position(0), latest = position(ROWS - 1);
    const int lowest = max(earliest - behind, 0) / PAGE * PAGE, highest = min(latest + ahead + 1, span.n_keys);
    const int share = ceil_div(max(highest - lowest, 0), KEYS * n_splits) * KEYS;
    const int begin = lowest + split * share, end = min(begin + share, highest);

    u16* queries = (u16*)shared_memory();
    auto slot = [&](int step) { return queries + ROWS * PITCH + step % SLOTS * SLOT; };
    u16* expanded = queries + ROWS * PITCH + SLOTS * SLOT;
    auto fetch = [&](int step) {  // even steps are keys, odd ones values
        const int first = begin + step / 2 * KEYS, bits = step % 2 ? V_BITS : K_BITS;
        const Array a = step % 2 ? v : k;
        if (first < end) {
            const u16* pages[KEYS / PAGE];
            UNROLLED(p, KEYS / PAGE) {
                const int page = min(first + p * PAGE, end - 1) / PAGE;
                pages[p] = a.at + blockIdx.y * a.head + (batch.pages ? batch.pages[span.first_page + page] * a.outer
                                                                     : blockIdx.z * a.outer + page * PAGE * a.token);
            }
            if (bits < 16) UNROLLED(p, KEYS / PAGE) {
                const int length = head_bytes(bits, HEAD) / 2;
                for (int i = 8 * threadIdx.x; i < length; i += 8 * THREADS) copy_async(slot(step) + p * length + i, pages[p] + i, true);
            }
            else UNROLLED(i, KEYS / PASS) {
                const int key = i * PASS + threadIdx.x / LANES % PASS;
                const bool valid = first + key < end;
                copy_row(slot(step) + key * PITCH, (key < PAGE ? pages[0] : pages[KEYS / PAGE - 1]) + (valid ? key % PAGE * (int)a.token : 0), valid);
            }
        }
        copy_commit();
    };
    auto arrived = [&](int step) {
        copy_wait<SLOTS - 2>();
        __syncthreads();  // this tile has arrived for everyone, and everyone has left the slot to be refilled
        fetch(step + SLOTS - 1);
        return slot(step);
    };

    for (int i = threadIdx.x / LANES; i < ROWS; i += PASS) {
        const int row = min(first_row + i, n_rows - 1);
        const i64 token = span.first_row + row / group, head = blockIdx.y * group + row % group;
        copy_row(queries + i * PITCH, q.at + blockIdx.z * q.outer + token * q.token + head * q.head, true);
    }
    UNROLLED(step, SLOTS - 1) fetch(step);

    // Lane 4g + t holds, of each 16 x 8 piece, columns 2t and 2t + 1 of rows g (h = 0) and g + 8 (h = 1).
    float out[TILES][WIDTH / 8][4] = {}, peak[TILES][2], total[TILES][2] = {};
    UNROLLED(i, TILES) UNROLLED(h, 2) peak[i][h] = MINUS_INFINITY;

    for (int turn = 0; begin + turn * KEYS < end; ++turn) {
        const int first = begin + turn * KEYS;
        const u16* keys = as_halves<K_BITS>(arrived(2 * turn), expanded, end - first);
        float scores[TILES][KEYS / 8][4] = {};
        UNROLLED(d, HEAD / 16) {
            u32 a[TILES][4], b[4];
            UNROLLED(i, TILES) load_matrices<false>(a[i], queries + (my_row + 16 * i + lane % 16) * PITCH + 16 * d + lane / 16 * 8);
            UNROLLED(j, KEYS / 16) {
                load_matrices<false>(b, keys + (16 * j + lane / 16 * 8 + lane % 8) * PITCH + 16 * d + lane / 8 % 2 * 8);
                UNROLLED(i, TILES) UNROLLED(n, 2) mma<BRAIN>(scores[i][2 * j + n], a[i], b[2 * n], b[2 * n + 1]);
            }
        }

        // Only tiles at an edge pay for the mask. Elsewhere a positive scale can wait for the exponent's multiply-add.
        float factor = scale;
        if (first + KEYS > min(end, earliest + ahead + 1) || first < latest - behind || scale <= 0) {
            factor = 1;
            UNROLLED(i, TILES) UNROLLED(h, 2) {
                const int at = position(my_row + 16 * i + 8 * h + lane / 4), mine = first + lane % 4 * 2;
                const int from = at - behind - mine, to = min(at + ahead, end - 1) - mine;
                UNROLLED(j, KEYS / 8) UNROLLED(n, 2) {
                    float& score = scores[i][j][2 * h + n];
                    score = 8 * j + n >= from && 8 * j + n <= to ? score * scale : MINUS_INFINITY;
                }
            }
        }

        // The layout of a result is that of an `a` operand, so the weights go on to the next product without moving.
        u32 weights[TILES][KEYS / 16][4];
        UNROLLED(i, TILES) UNROLLED(h, 2) {
            float most = MINUS_INFINITY;
            UNROLLED(j, KEYS / 8) most = fmaxf(most, fmaxf(scores[i][j][2 * h], scores[i][j][2 * h + 1]));
            most = fmaxf(peak[i][h], max_across<4>(most) * factor);
            const float shift = most == MINUS_INFINITY ? 0 : most;  // no key yet: inf - inf would be NaN
            const float fade = fast_exp2(peak[i][h] - shift);
            peak[i][h] = most, total[i][h] *= fade;
            UNROLLED(d, WIDTH / 8) out[i][d][2 * h] *= fade, out[i][d][2 * h + 1] *= fade;
            UNROLLED(j, KEYS / 8) {
                const float a = fast_exp2(scores[i][j][2 * h] * factor - shift), b = fast_exp2(scores[i][j][2 * h + 1] * factor - shift);
                total[i][h] += a + b;
                weights[i][j / 2][j % 2 * 2 + h] = pack<BRAIN>(a, b);
            }
        }

        const u16* values = as_halves<V_BITS>(arrived(2 * turn + 1), expanded, end - first) + my_column;
        UNROLLED(j, KEYS / 16) UNROLLED(d, WIDTH / 16) {
            u32 b[4];
            load_matrices<true>(b, values + (16 * j + lane % 16) * PITCH + 16 * d + lane / 16 * 8);
            UNROLLED(i, TILES) UNROLLED(n, 2) mma<BRAIN>(out[i][2 * d + n], weights[i][j], b[2 * n], b[2 * n + 1]);
        }
    }
    copy_wait<0>();  // a block with no keys still has its queries on the way

    UNROLLED(i, TILES) UNROLLED(h, 2) {
        const int row = first_row + my_row + 16 * i + 8 * h + lane / 4, column = my_column + lane % 4 * 2;
        const float sum = sum_across<4>(total[i][h]), inverse = sum == 0 ? 0 : __fdividef(1, sum);
        if (row >= n_rows) continue;
        if (n_splits == 1) {
            const i64 index = batch.out_index(batch.span(), row) + column;  // read again: keeping it would spill
            UNROLLED(d, WIDTH / 8) batch.store(index + 8 * d, out[i][d][2 * h] * inverse, out[i][d][2 * h + 1] * inverse);
        } else {
            float* partial = batch.partial(row, split);
            UNROLLED(d, WIDTH / 8) *(float2*)(partial + 8 * d + column) = float2{out[i][d][2 * h], out[i][d][2 * h + 1]};
            if (column == 0) *(float2*)(partial + HEAD) = float2{peak[i][h], sum};
        }
    }
}
