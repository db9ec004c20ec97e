// Hopper's asynchronous units, as the PTX manual specifies them: mbarriers, bulk and tensor copies (TMA), and wgmma.
//
// A copy poisons its destination when it is issued, and completes only when no thread can run without it. A wgmma
// reads its operands when it is issued, and owns them and its accumulators, which hold NaN, until it is waited for.
#include <cmath>
#include <cstring>
#include <map>
#include <vector>

#include "runtime.h"

namespace host {
struct Mbarrier {
    unsigned char phase_parity, arrival_count;
    short pending_arrivals;
    int pending_bytes;
};

struct BulkCopy {
    unsigned char* destination;
    std::vector<unsigned char> bytes;
    Mbarrier* mbarrier;
};

struct Range {
    const unsigned char *start, *end;
    int group;
};

struct PendingAccumulator {
    std::vector<float> values;  // [16][column_count]
    float* registers[32];
    int group;
};

struct WarpState {
    std::map<float*, PendingAccumulator> accumulators;
    std::vector<Range> operand_ranges;
    int group_count = 0;
    bool is_fenced = false;
};

static std::vector<BulkCopy> bulk_copies;
static std::map<int, WarpState> warps;

static Mbarrier& get_mbarrier(void* address) {
    check_shared(address, 8);
    if (((Mbarrier*)address)->phase_parity > 1) fail("an mbarrier was used before its initialization");
    return *(Mbarrier*)address;
}

static void advance_phase(Mbarrier& mbarrier) {
    if (mbarrier.pending_arrivals < 0) fail("too many arrivals in one phase of an mbarrier");
    if (mbarrier.pending_arrivals || mbarrier.pending_bytes) return;
    mbarrier.phase_parity ^= 1;
    mbarrier.pending_arrivals = mbarrier.arrival_count;
}

void init_mbarrier(void* address, int arrival_count) {
    check_shared(address, 8);
    *(Mbarrier*)address = {0, (unsigned char)arrival_count, (short)arrival_count, 0};
}

void arrive_mbarrier(void* address, int expected_bytes) {
    Mbarrier& mbarrier = get_mbarrier(address);
    mbarrier.pending_bytes += expected_bytes;
    --mbarrier.pending_arrivals;
    advance_phase(mbarrier);
}

void wait_mbarrier(void* address, int parity) { block_while(&get_mbarrier(address).phase_parity, parity); }

static void start_copy(void* destination, std::vector<unsigned char> bytes, int alignment, void* mbarrier) {
    unsigned char* start = (unsigned char*)destination;
    check_shared_range(start, bytes.size(), alignment);
    for (const auto& [index, warp] : warps) {
        for (const Range& range : warp.operand_ranges) {
            if (start < range.end && range.start < start + bytes.size()) fail("a copy overwrites an operand of a running wgmma");
        }
    }
    std::memset(start, 0xFF, bytes.size());
    bulk_copies.push_back({start, std::move(bytes), &get_mbarrier(mbarrier)});
}

void copy_bulk(void* destination, const void* source, int byte_count, void* mbarrier) {
    if (byte_count <= 0 || byte_count % 16 || (size_t)source % 16) return fail("a misaligned bulk copy");
    const unsigned char* start = (const unsigned char*)source;
    start_copy(destination, {start, start + byte_count}, 16, mbarrier);
}

// The 128-byte swizzle: bits 7 to 9 of a shared-memory address are XORed into bits 4 to 6.
static int swizzle(int address) { return address ^ (address >> 7 & 7) << 4; }

// Elements of the box that are outside the tensor are zeros.
void copy_tensor(void* destination, const TensorMap& map, const int (&coordinates)[4], void* mbarrier) {
    const int base = (unsigned char*)destination - shared();
    if (base % 128) return fail("a misaligned tensor copy");
    std::vector<unsigned char> bytes(map.box[0] * map.box[1] * map.box[2] * map.element_bytes);
    for (int position = 0; position < (int)bytes.size(); position += 16) {
        long long remainder = position / map.element_bytes, offset = 0;
        bool is_inside = true;
        for (int axis = 0; axis < 4; ++axis) {
            const long long extent = axis < 3 ? map.box[axis] : 1, index = coordinates[axis] + remainder % extent;
            remainder /= extent;
            is_inside &= index >= 0 && index < map.sizes[axis];
            offset += index * (axis ? map.byte_strides[axis - 1] : map.element_bytes);
        }
        if (is_inside) std::memcpy(&bytes[map.is_swizzled ? swizzle(base + position) - base : position], map.data + offset, 16);
    }
    start_copy(destination, std::move(bytes), 128, mbarrier);
}

bool complete_one_copy() {
    if (bulk_copies.empty()) return false;
    const auto copy = bulk_copies.begin() + draw_random(bulk_copies.size());
    std::memcpy(copy->destination, copy->bytes.data(), copy->bytes.size());
    copy->mbarrier->pending_bytes -= copy->bytes.size();
    advance_phase(*copy->mbarrier);
    bulk_copies.erase(copy);
    return true;
}

static float decode_element(unsigned short bits, bool is_bf16) {
    return is_bf16 ? __builtin_bit_cast(float, (unsigned)bits << 16) : (float)__builtin_bit_cast(_Float16, bits);
}

// Rows `first` to `first + count` of an operand in shared memory, as [16][count].
static void read_operand(float* values, unsigned long long descriptor, int first, int count, bool is_transposed, bool is_bf16) {
    if (descriptor >> 62 != 1) return fail("a matrix descriptor without the 128-byte swizzle");
    const int start = (descriptor & 0x3FFF) << 4;
    const int leading_bytes = (descriptor >> 16 & 0x3FFF) << 4;
    const int stride_bytes = (descriptor >> 32 & 0x3FFF) << 4;
    auto get_address = [&](int row, int k) {
        if (is_transposed) return start + row / 64 * leading_bytes + row % 64 * 2 + k / 8 * stride_bytes + k % 8 * 128;
        return start + row / 8 * stride_bytes + row % 8 * 128 + 2 * k;
    };
    const unsigned char* memory = shared();
    const int lowest = get_address(first, 0) & -128, highest = (get_address(first + count - 1, 15) | 127) + 1;
    check_shared_range(memory + lowest, highest - lowest, 128);
    WarpState& warp = warps[get_warp_index()];
    warp.operand_ranges.push_back({memory + lowest, memory + highest, warp.group_count});
    for (int k = 0; k < 16; ++k) {
        for (int row = 0; row < count; ++row)
            values[k * count + row] = decode_element(*(const unsigned short*)(memory + swizzle(get_address(first + row, k))), is_bf16);
    }
}

// Where register `i` of a lane is in its warp's [16][column_count] part of the result.
static int get_accumulator_index(int lane, int i, int column_count) {
    return (lane / 4 + i / 2 % 2 * 8) * column_count + i / 4 * 8 + lane % 4 * 2 + i % 2;
}

static void run_wgmma(void* const* lanes) {
    const Wgmma& op = *(Wgmma*)lanes[0];
    const int n = op.column_count;
    WarpState& warp = warps[get_warp_index()];
    if (!warp.is_fenced) fail("a wgmma without a wgmma.fence before it");
    float a[16][16], b[16 * 256];  // both are indexed by k first
    read_operand(b, op.b_descriptor, 0, n, op.transposes_b, op.is_bf16);
    if (!op.a_registers) read_operand(a[0], op.a_descriptor, get_warp_index() % 4 * 16, 16, false, op.is_bf16);
    for (int lane = 0; op.a_registers && lane < 32; ++lane) {
        for (int i = 0; i < 8; ++i) {
            const unsigned pair = ((Wgmma*)lanes[lane])->a_registers[i / 2];
            a[lane % 4 * 2 + i % 2 + i / 4 * 8][lane / 4 + i / 2 % 2 * 8] = decode_element(pair >> i % 2 * 16, op.is_bf16);
        }
    }
    PendingAccumulator& pending = warp.accumulators[op.accumulators];
    if (pending.values.empty()) {
        pending.values.resize(16 * n);
        for (int lane = 0; lane < 32; ++lane) {
            float* registers = pending.registers[lane] = ((Wgmma*)lanes[lane])->accumulators;
            for (int i = 0; i < n / 2; ++i) {
                pending.values[get_accumulator_index(lane, i, n)] = registers[i];
                registers[i] = NAN;
            }
        }
    }
    pending.group = warp.group_count;
    if (!op.accumulates) pending.values.assign(16 * n, 0);
    for (int row = 0; row < 16; ++row) {
        for (int k = 0; k < 16; ++k) {
            for (int column = 0; column < n; ++column) pending.values[row * n + column] += a[k][row] * b[k * n + column];
        }
    }
}

static void retire_groups(void* const* lanes) {
    WarpState& warp = warps[get_warp_index()];
    const int first_pending = warp.group_count - *(int*)lanes[0];
    std::erase_if(warp.operand_ranges, [&](const Range& range) { return range.group < first_pending; });
    std::erase_if(warp.accumulators, [&](const auto& entry) {
        const PendingAccumulator& pending = entry.second;
        if (pending.group >= first_pending) return false;
        const int n = pending.values.size() / 16;
        for (int lane = 0; lane < 32; ++lane) {
            for (int i = 0; i < n / 2; ++i) pending.registers[lane][i] = pending.values[get_accumulator_index(lane, i, n)];
        }
        return true;
    });
    warp.is_fenced = false;
}

void issue_wgmma(Wgmma operands) { collective(run_wgmma, &operands); }
void wait_wgmma(int pending_groups) { collective(retire_groups, &pending_groups); }
void fence_wgmma() { collective([](void* const*) { warps[get_warp_index()].is_fenced = true; }, nullptr); }
void commit_wgmma() { collective([](void* const*) { ++warps[get_warp_index()].group_count; }, nullptr); }

void check_async_work_done() {
    if (!bulk_copies.empty()) fail("a block ended with a bulk copy in flight");
    for (const auto& [index, warp] : warps) {
        if (!warp.accumulators.empty()) fail("a block ended with a wgmma in flight");
    }
    bulk_copies.clear();
    warps.clear();
}
}
