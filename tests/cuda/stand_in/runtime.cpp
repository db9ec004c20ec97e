// Runs a kernel on the host, one fiber for each thread, with the least favourable schedule that a GPU may choose:
// blocks and warps run in a shuffled order, a warp runs as far ahead as the barriers let it, shared memory starts as
// NaN, and an asynchronous copy poisons its destination at once but delivers only at the wait.
#include "runtime.h"

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <vector>

Index threadIdx, blockIdx, gridDim;

namespace host {
constexpr int MAX_CLUSTER_SIZE = 8, MAX_THREADS = 1024, MAX_SHARED_BYTES = 227 << 10, GUARD_BYTES = 4096;

enum State { READY, AT_COLLECTIVE, BLOCKED, DONE };
struct Copy { void* to; const void* from; int group; };

struct Thread {
    jmp_buf context;
    char* stack;
    bool started, waited;
    State state;
    Collective work;
    void* operands;
    const unsigned char* watched_byte;  // the thread is BLOCKED while this equals `watched_value`
    int watched_value;
    std::vector<Copy> copies;
    int n_groups;
};

struct Barrier {
    int arrival_count;
    unsigned char generation;
};

struct Block {
    alignas(1024) unsigned char memory[MAX_SHARED_BYTES + GUARD_BYTES];
    Thread threads[MAX_THREADS];
    Barrier barriers[16];
    Index index;
    int live_count;
};

static Block blocks[MAX_CLUSTER_SIZE], *block;
static Thread* current;
static Barrier cluster_barrier;
static jmp_buf scheduler;
static void (*kernel)(void**);
static void** parameters;
static const char* failure;
static int shared_bytes, block_size, cluster_size, cluster_live_count;
static std::mt19937 generator;

static void pause(State state) {
    current->state = state;
    if (!_setjmp(current->context)) _longjmp(scheduler, 1);
}

static void release(Barrier& barrier) { barrier = {0, (unsigned char)(barrier.generation + 1)}; }

// A thread that has exited counts as arrived at every later cluster barrier.
static void leave_cluster() {
    --block->live_count;
    if (--cluster_live_count == cluster_barrier.arrival_count) release(cluster_barrier);
}

static void run_thread() {
    for (;;) {
        kernel(parameters);
        if (!current->waited) fail("a thread never waited for the kernel before");
        if (!current->copies.empty()) fail("a thread ended with a copy on its way");
        leave_cluster();
        pause(DONE);
    }
}

static void resume(int index) {
    current = block->threads + index;
    threadIdx = {unsigned(index), 0, 0};
    if (_setjmp(scheduler)) return;
    if (current->started) _longjmp(current->context, 1);
    ucontext_t start;  // only for the first entry: swapcontext would make a system call at every switch
    getcontext(&start);
    if (!current->stack) current->stack = new char[1 << 16];
    current->started = true;
    start.uc_stack.ss_sp = current->stack;
    start.uc_stack.ss_size = 1 << 16;
    makecontext(&start, run_thread, 0);
    setcontext(&start);
}

unsigned char* shared() { return block->memory; }
void fail(const char* reason) { failure = failure ? failure : reason; }
void waited() { current->waited = true; }
bool has_waited() { return current->waited; }
void commit() { ++current->n_groups; }
int get_warp_index() { return (block - blocks) * MAX_THREADS / 32 + (current - block->threads) / 32; }
int draw_random(int bound) { return generator() % bound; }

void block_while(const unsigned char* byte, int value) {
    current->watched_byte = byte;
    current->watched_value = value;
    if (*byte == value) pause(BLOCKED);
}

static void arrive(Barrier& barrier, int thread_count, bool blocks) {
    current->watched_byte = &barrier.generation;
    current->watched_value = barrier.generation;
    if (++barrier.arrival_count == thread_count) release(barrier);
    if (blocks) pause(BLOCKED);
}

void arrive_named(int id, int thread_count, bool blocks) { arrive(block->barriers[id], thread_count, blocks); }
void barrier() { arrive_named(0, block_size, true); }

void sync_cluster() { arrive(cluster_barrier, cluster_live_count, true); }

const void* map_to_rank(const void* pointer, int rank) {
    if (rank >= cluster_size || !blocks[rank].live_count) fail("a read from a block that is not running");
    return blocks[rank % cluster_size].memory + ((const unsigned char*)pointer - block->memory);
}

void collective(Collective work, void* operands) {
    current->work = work;
    current->operands = operands;
    pause(AT_COLLECTIVE);
}

void check_shared_range(const void* start, int byte_count, int alignment) {
    const long offset = (const unsigned char*)start - block->memory;
    if (offset >= 0 && offset + byte_count <= shared_bytes && offset % alignment == 0) return;
    fail("a bad address in shared memory");
}

void check_shared(const void* at, int n_bytes) { check_shared_range(at, n_bytes, n_bytes); }

void copy_later(void* to, const void* from, bool valid) {
    check_shared(to, 16);
    if ((size_t)from % 16) fail("a misaligned copy");
    if (!current->waited) fail("a copy began before the wait");
    if (failure) return;
    std::memset(to, 0xFF, 16);
    current->copies.push_back({to, valid ? from : nullptr, current->n_groups});
}

void deliver(int pending) {
    auto& copies = current->copies;
    auto copy = copies.begin();
    for (; copy != copies.end() && copy->group < current->n_groups - pending; ++copy)
        copy->from ? std::memcpy(copy->to, copy->from, 16) : std::memset(copy->to, 0, 16);
    copies.erase(copies.begin(), copy);
}

static std::vector<int> shuffle_indices(int count) {
    std::vector<int> order(count);
    std::iota(order.begin(), order.end(), 0);
    std::shuffle(order.begin(), order.end(), generator);
    return order;
}

// Runs until no lane can go on. Returns whether any lane ran.
static bool run_warp(int first, int lane_count) {
    Thread* lanes = block->threads + first;
    auto is_runnable = [](const Thread& t) { return t.state == READY || (t.state == BLOCKED && *t.watched_byte != t.watched_value); };
    bool progressed = false;
    while (!failure) {
        const int flip = generator() % 32;
        for (int i = 0; i < 32 && !failure; ++i) {
            if ((i ^ flip) >= lane_count || !is_runnable(lanes[i ^ flip])) continue;
            resume(first + (i ^ flip));
            progressed = true;
        }
        void* operands[32];
        int arrived_count = 0;
        for (int i = 0; i < lane_count; ++i) {
            if (lanes[i].state == AT_COLLECTIVE) operands[arrived_count++] = lanes[i].operands;
        }
        if (arrived_count < 32) break;
        for (int i = 0; i < 32; ++i) {
            if (lanes[i].work != lanes[0].work) fail("a warp's lanes are at different collectives");
            lanes[i].state = READY;
        }
        current = lanes;
        if (!failure) lanes[0].work(operands);
    }
    return progressed;
}

static void run_cluster() {
    const int warp_count = (block_size + 31) / 32;
    for (bool progressed = true; progressed && !failure;) {
        progressed = false;
        for (int warp : shuffle_indices(cluster_size * warp_count)) {
            block = blocks + warp / warp_count;
            blockIdx = block->index;
            const int first = warp % warp_count * 32;
            progressed |= run_warp(first, std::min(32, block_size - first));
        }
        const bool is_live = std::any_of(blocks, blocks + cluster_size, [](const Block& b) { return b.live_count; });
        if (!progressed && is_live) progressed = complete_one_copy();  // as late as possible
    }
    for (block = blocks; block < blocks + cluster_size; ++block) {
        if (block->live_count) fail("a deadlock: threads wait at a barrier or a collective that the others never reach");
        for (Thread* t = block->threads; t < block->threads + block_size; ++t) t->started &= t->state == DONE;
        const unsigned char* guard = block->memory + shared_bytes;
        if (std::count(guard, guard + GUARD_BYTES, 0xFF) < GUARD_BYTES) fail("a write beyond shared memory");
    }
    check_async_work_done();
}

// A cluster is `cluster_z` blocks that are adjacent in z.
extern "C" const char* launch(void (*entry)(void**), void** arguments, int x, int y, int z, int n_threads, int n_shared, int cluster_z) {
    kernel = entry;
    parameters = arguments;
    shared_bytes = n_shared;
    block_size = n_threads;
    cluster_size = cluster_z;
    failure = nullptr;
    gridDim = {unsigned(x), unsigned(y), unsigned(z)};
    for (unsigned cluster : shuffle_indices(x * y * z / cluster_size)) {
        cluster_barrier = {};
        cluster_live_count = cluster_size * n_threads;
        for (int rank = 0; rank < cluster_size; ++rank) {
            Block& b = blocks[rank];
            b.index = {cluster % x, cluster / x % y, cluster / x / y * cluster_size + rank};
            b.live_count = n_threads;
            std::memset(b.barriers, 0, sizeof b.barriers);
            std::memset(b.memory, 0xFF, n_shared + GUARD_BYTES);
            for (Thread* t = b.threads; t < b.threads + n_threads; ++t) {
                t->state = READY;
                t->waited = false;
                t->copies.clear();
            }
        }
        run_cluster();
        if (failure) break;
    }
    return failure;
}

extern "C" void seed(int value) { generator.seed(value); }

// The kernels are compiled with -fsanitize=alignment, since a GPU faults where the host would not.
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) {
    fail("a misaligned access");
    pause(AT_COLLECTIVE);  // the launch has failed, so the access is never made
}
}
