// Flash attention for prefill on Hopper. Constants: HEAD_DIM, IS_BF16, IS_PAGED and KEYS (in a block of keys).
//
// A persistent block takes tiles of 128 queries of one head from a queue, longest first. One producer warp loads Q, K
// and V with TMA. Two consumer warpgroups have 64 queries each, and alternate on the tensor cores: one issues the next
// Q K^T and the previous P V, while the other computes its online softmax.
#include "cache.cuh"
#include "sm90/pipeline.cuh"

constexpr int ROWS = 128, PANELS = HEAD_DIM / 64, NUM_STAGES = 2;
constexpr int BOX_ROWS = IS_PAGED ? PAGE : KEYS;  // of one copy of K or V
constexpr int RESCALE_THRESHOLD = 8;  // row_max may lag by this power of two, so that most blocks need no rescaling

// Sequences have their own `spans` and `pages`, or else have equal lengths. `out` is [token][head][HEAD_DIM]: f32 for
// a paged cache, else the type of the inputs. A query at position p attends to keys p - window_left to p + window_right.
struct Problem {
    const Span* spans;
    const int* pages;
    void* out;
    u32* tile_counter;  // zero at the start and at the end
    i64 sequence_count, max_queries, key_count, head_count, group_size, section_heads, window_left, window_right;
    float scale;  // positive, and includes log2(e)

    INLINE int count_tiles() const { return sequence_count * head_count * ceil_div(max_queries, ROWS); }
};

struct Tile {
    int sequence, head, first_page, key_count;
    int first_token, row_count, first_position;  // `first_token` indexes Q; a row count of 0 ends the queue
    int lowest_key, top_block, block_count;      // blocks of keys go from the diagonal backward

    // Tiles are numbered longest first, within sections of heads whose K and V fit in L2.
    static INLINE Tile locate(const Problem& p, int index) {
        const int tiles_per_head = ceil_div(p.max_queries, ROWS), section_size = p.section_heads * tiles_per_head;
        const int first_head = index / section_size * p.section_heads, offset = index % section_size;
        const int section_heads = min((int)p.section_heads, (int)(p.sequence_count * p.head_count) - first_head);
        const int flat_head = first_head + offset % section_heads, first_row = (tiles_per_head - 1 - offset / section_heads) * ROWS;
        Tile tile;
        tile.sequence = flat_head / (int)p.head_count;
        tile.head = flat_head % (int)p.head_count;
        const Span span = IS_PAGED ? p.spans[tile.sequence] : Span{0, (int)p.max_queries, (int)p.key_count, 0};
        tile.first_page = span.first_page;
        tile.key_count = span.n_keys;
        tile.first_token = span.first_row + first_row;
        tile.row_count = min(ROWS, span.n_queries - first_row);
        tile.first_position = first_row + span.n_keys - span.n_queries;
        tile.lowest_key = max(tile.first_position - (int)p.window_left, 0);
        tile.top_block = max(min(tile.first_position + tile.row_count + (int)p.window_right, span.n_keys) - 1, 0) / KEYS;
        tile.block_count = tile.top_block - tile.lowest_key / KEYS + 1;
        return tile;
    }
};

struct Shared {
    u16 q[PANELS][ROWS][64], k[NUM_STAGES][PANELS][KEYS][64], v[NUM_STAGES][PANELS][KEYS][64];
    Ring q_ring, k_ring, v_ring;
    Tile tile;
};

INLINE Cursor get_cursor(int step) { return {step % NUM_STAGES, step / NUM_STAGES}; }

// The tensor maps are (dimension, token, head, sequence or page).
INLINE void produce(Shared& shared, const TensorMap& q, const TensorMap& k, const TensorMap& v, const Problem& p) {
    const int lane = threadIdx.x % 32, tile_count = p.count_tiles();
    Cursor q_cursor;
    for (int step = 0, index = blockIdx.x; index < tile_count;) {
        const Tile tile = Tile::locate(p, index);
        // A lane copies one box. A page that holds no visible key may be stale, so zeros are loaded from out of range.
        const int panel = lane % PANELS, box_row = lane / PANELS * BOX_ROWS, kv_head = tile.head / (int)p.group_size;
        auto load_block = [&](Ring& ring, auto& stages, const TensorMap& map, int block) {
            const int key = (tile.top_block - block) * KEYS + box_row;
            const bool is_visible = box_row < KEYS && key < tile.key_count && key + PAGE > tile.lowest_key;
            const int outer = !IS_PAGED ? tile.sequence : is_visible ? p.pages[tile.first_page + key / PAGE] : -1;
            const Cursor cursor = get_cursor(step + block);
            u64& full = ring.acquire(cursor, sizeof stages[0]);
            if (box_row < KEYS) load_tensor(stages[cursor.stage][panel][box_row], map, 64 * panel, IS_PAGED ? 0 : key, kv_head, outer, full);
        };
        if (tile.row_count > 0) {
            load_block(shared.k_ring, shared.k, k, 0);
            wait_barrier(shared.q_ring.empty[0], q_cursor.phase - 1);
            if (lane == 0) shared.tile = tile;
            u64& full = shared.q_ring.acquire(q_cursor, sizeof shared.q);
            if (lane < PANELS) load_tensor(shared.q[panel], q, 64 * panel, tile.first_token, tile.head, IS_PAGED ? 0 : tile.sequence, full);
            for (int block = 1; block < tile.block_count; ++block) {
                load_block(shared.k_ring, shared.k, k, block);
                load_block(shared.v_ring, shared.v, v, block - 1);
            }
            load_block(shared.v_ring, shared.v, v, tile.block_count - 1);
            step += tile.block_count;
            q_cursor.advance(1);
        }
        // There are tile_count increments in all, which wrap the counter back to 0.
        index = gridDim.x + broadcast_lane_zero(lane == 0 ? atomicInc(p.tile_counter, tile_count - 1) : 0);
    }
    wait_barrier(shared.q_ring.empty[0], q_cursor.phase - 1);
    if (lane == 0) shared.tile.row_count = 0;
    shared.q_ring.acquire(q_cursor, 0);
}

// The last page's unused slots may hold NaN, which a probability of 0 would not cancel.
INLINE void clear_unused_values(Shared& shared, Cursor cursor, int valid_count, int warpgroup) {
    if (valid_count >= KEYS || valid_count % PAGE == 0) return;
    shared.v_ring.wait(cursor);
    for (int i = 8 * valid_count + threadIdx.x % 128; i < 8 * ceil_div(valid_count, PAGE) * PAGE; i += 128)
        UNROLLED(panel, PANELS) ((uint4*)shared.v[cursor.stage][panel])[i] = uint4{};
    fence_async_proxy();
    sync_named(3 + warpgroup, 128);
}

INLINE void consume(Shared& shared, const Problem& p, int warpgroup) {
    const int lane = threadIdx.x % 32, row = threadIdx.x / 32 * 16 + lane / 4;
    const int window_left = p.window_left, window_right = p.window_right;
    if (warpgroup == 1) arrive_named(1, 256);  // warpgroup 0 goes first
    int step = 0;
    for (Cursor q_cursor;; q_cursor.advance(1)) {
        shared.q_ring.wait(q_cursor);
        const Tile tile = shared.tile;
        if (broadcast_lane_zero(tile.row_count) == 0) return;

        // Lane 4g + t holds, of each 8 columns, 2t and 2t + 1 of rows g (h = 0) and g + 8 (h = 1).
        float output[HEAD_DIM / 2] = {}, scores[KEYS / 2], row_max[2] = {-1e30f, -1e30f}, row_sum[2] = {}, rescale[2];
        u32 probabilities[KEYS / 16][4];
        int first_key = broadcast_lane_zero(tile.top_block * KEYS);

        auto issue_scores = [&](Cursor cursor) {
            const u64 q = make_descriptor(shared.q[0][64 * warpgroup]), k = make_descriptor(shared.k[cursor.stage]);
            fence_wgmma();
            UNROLLED(d, HEAD_DIM / 16) wgmma_shared<IS_BF16>(scores, q + d / 4 * ROWS * 8 + d % 4 * 2, k + d / 4 * KEYS * 8 + d % 4 * 2, d > 0);
            commit_wgmma();
        };
        auto issue_output = [&](Cursor cursor) {
            shared.v_ring.wait(cursor);
            const u64 v = make_descriptor(shared.v[cursor.stage], KEYS * 128);
            pin_registers(output);
            fence_wgmma();
            UNROLLED(j, KEYS / 16) wgmma_registers<IS_BF16, true>(output, probabilities[j], v + j * 128);
            commit_wgmma();
        };
        auto update_online_softmax = [&](bool is_masked) {
            pin_registers(scores);
            if (is_masked) UNROLLED(h, 2) {
                const int position = tile.first_position + row + 8 * h, my_key = first_key + lane % 4 * 2;
                const int lowest = position - window_left - my_key, highest = min(position + window_right, tile.key_count - 1) - my_key;
                UNROLLED(j, KEYS / 8) UNROLLED(n, 2) {
                    if (8 * j + n < lowest || 8 * j + n > highest) scores[4 * j + 2 * h + n] = MINUS_INFINITY;
                }
            }
            UNROLLED(h, 2) {
                float block_max = MINUS_INFINITY, sum = 0;
                UNROLLED(j, KEYS / 8) block_max = fmaxf(block_max, fmaxf(scores[4 * j + 2 * h], scores[4 * j + 2 * h + 1]));
                block_max = max_across<4>(block_max) * p.scale;
                const float new_max = block_max > row_max[h] + RESCALE_THRESHOLD ? block_max : row_max[h];
                rescale[h] = fast_exp2(row_max[h] - new_max);
                row_max[h] = new_max;
                UNROLLED(j, KEYS / 8) UNROLLED(n, 2) {
                    float& score = scores[4 * j + 2 * h + n];
                    score = fast_exp2(score * p.scale - new_max);
                    sum += score;
                }
                row_sum[h] = row_sum[h] * rescale[h] + sum;
            }
        };
        auto pack_probabilities = [&] { UNROLLED(i, KEYS / 4) probabilities[i / 4][i % 4] = pack<IS_BF16>(scores[2 * i], scores[2 * i + 1]); };
        auto process_next_block = [&](bool is_masked) {
            const Cursor previous = get_cursor(step), cursor = get_cursor(++step);
            first_key -= KEYS;
            shared.k_ring.wait(cursor);
            sync_named(1 + warpgroup, 256);
            issue_scores(cursor);
            issue_output(previous);
            arrive_named(2 - warpgroup, 256);
            wait_wgmma<1>();
            shared.k_ring.release(cursor);
            update_online_softmax(is_masked);
            wait_wgmma<0>();
            pin_registers(output);
            shared.v_ring.release(previous);
            pack_probabilities();
            if (is_true_in_any_lane(rescale[0] != 1 || rescale[1] != 1)) UNROLLED(i, HEAD_DIM / 2) output[i] *= rescale[i / 2 % 2];
        };

        shared.k_ring.wait(get_cursor(step));
        issue_scores(get_cursor(step));
        wait_wgmma<0>();
        shared.k_ring.release(get_cursor(step));
        update_online_softmax(true);
        pack_probabilities();
        if (IS_PAGED) clear_unused_values(shared, get_cursor(step), tile.key_count - first_key, warpgroup);

        // Every row attends to all keys in [unmasked_start, unmasked_end).
        const int lowest_key = broadcast_lane_zero(tile.lowest_key);
        const int unmasked_start = broadcast_lane_zero(max(tile.first_position + tile.row_count - 1 - window_left, 0));
        const int unmasked_end = broadcast_lane_zero(tile.first_position + window_right + 1);
        while (first_key > lowest_key) {
            while (first_key <= unmasked_end && first_key - KEYS >= unmasked_start) process_next_block(false);
            if (first_key > lowest_key) process_next_block(true);
        }
        shared.q_ring.release(q_cursor);
        issue_output(get_cursor(step));
        wait_wgmma<0>();
        pin_registers(output);
        shared.v_ring.release(get_cursor(step++));

        UNROLLED(h, 2) {
            const float sum = sum_across<4>(row_sum[h]), inverse = sum == 0 ? 0 : __fdividef(1, sum);
            if (row + 8 * h >= tile.row_count) continue;
            const i64 token = (IS_PAGED ? 0 : tile.sequence * p.max_queries) + tile.first_token + row + 8 * h;
            const i64 first_pair = (token * p.head_count + tile.head) * (HEAD_DIM / 2) + lane % 4;
            UNROLLED(d, HEAD_DIM / 8) {
                const float2 pair{output[4 * d + 2 * h] * inverse, output[4 * d + 2 * h + 1] * inverse};
                if (IS_PAGED) ((float2*)p.out)[first_pair + 4 * d] = pair;
                else ((u32*)p.out)[first_pair + 4 * d] = pack<IS_BF16>(pair.x, pair.y);
            }
        }
    }
}

KERNEL(384, 1) attend_sm90(TENSOR_MAP_PARAMETER TensorMap q, TENSOR_MAP_PARAMETER TensorMap k, TENSOR_MAP_PARAMETER TensorMap v, Problem problem) {
    Shared& shared = get_shared<Shared>();
    const int warp = broadcast_lane_zero(threadIdx.x / 32);
    if (threadIdx.x == 0) {
        shared.q_ring.init(1, 8);
        shared.k_ring.init(NUM_STAGES, 8);
        shared.v_ring.init(NUM_STAGES, 8);
    }
    __syncthreads();
    wait_for_predecessor();
    if (warp >= 8) {
        decrease_registers<40>();
        if (warp == 8) produce(shared, q, k, v, problem);
    } else {
        increase_registers<232>();
        consume(shared, problem, warp / 4);
    }
}
