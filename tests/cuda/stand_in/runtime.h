// The interface between the host versions of the primitives and the emulator's runtime.
#pragma once

struct Index { unsigned x, y, z; };
extern Index threadIdx, blockIdx, gridDim;

namespace host {
using Collective = void (*)(void* const* lanes);

// runtime.cpp: threads, barriers and cp.async
unsigned char* shared();
void fail(const char* reason);
void waited();
bool has_waited();
void barrier();
void arrive_named(int id, int thread_count, bool blocks);
void sync_cluster();
const void* map_to_rank(const void* pointer, int rank);
void block_while(const unsigned char* byte, int value);
void collective(Collective work, void* operands);  // once all 32 lanes are here, `work` runs on their operands
void copy_later(void* to, const void* from, bool valid);
void commit();
void deliver(int pending);
void check_shared(const void* at, int n_bytes);
void check_shared_range(const void* start, int byte_count, int alignment);
int get_warp_index();  // within the cluster
int draw_random(int bound);

// hopper.cpp: mbarriers, bulk copies and wgmma
struct TensorMap {
    const unsigned char* data;
    long long sizes[4], byte_strides[3], box[3], element_bytes, is_swizzled;
};

void init_mbarrier(void* mbarrier, int arrival_count);
void arrive_mbarrier(void* mbarrier, int expected_bytes);
void wait_mbarrier(void* mbarrier, int parity);
void copy_bulk(void* destination, const void* source, int byte_count, void* mbarrier);
void copy_tensor(void* destination, const TensorMap& map, const int (&coordinates)[4], void* mbarrier);

struct Wgmma {
    float* accumulators;
    int column_count;
    const unsigned* a_registers;  // null if `a_descriptor` is used
    unsigned long long a_descriptor, b_descriptor;
    bool is_bf16, transposes_b, accumulates;
};

void fence_wgmma();
void issue_wgmma(Wgmma operands);
void commit_wgmma();
void wait_wgmma(int pending_groups);

bool complete_one_copy();
void check_async_work_done();
}
