// A stand-in for libcuda.so.1 that runs the kernels' source on the CPU, so that their logic and the
// host code around them are tested where there is no GPU. It shows nothing about speed, races
// between streams or blocks, or the PTX in cuda/carry.cuh and cuda/warp.cuh.
//
// EMULATED_GPUS lists the GPUs in the driver's order, each as its PCI bus and compute capability,
// such as 65:90,23:86. One on bus 0 answers no query, and one on bus 255 loads no kernels.
// EMULATED_CUDA is the driver's release, such as 12080 for 12.8. EMULATED_START_ERROR is what
// cuInit returns, and EMULATED_OPEN_ERROR what making a context does.
//
// A GPU has EMULATED_MIB of memory. The file that EMULATED_OTHERS names has the MiB that other
// programs hold, and then any MiB more that they take just before each allocation.
//
// Events measure no time, unless EMULATED_TIMES gives some kernels' milliseconds, such as
// accumulate_g1:3,add_chains_g1:2. Every other kernel then takes one.
#include <setjmp.h>
#include <sys/mman.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <functional>
#include <map>
#include <mutex>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "device.h"
// After device.h, which defines CUDA's keywords.
#include "../../cuda/kernels.cu"

namespace {

constexpr int SUCCESS = 0, INVALID_VALUE = 1, OUT_OF_MEMORY = 2, NO_BINARY_FOR_GPU = 209,
              NOT_FOUND = 500, UNKNOWN = 999;
constexpr size_t MIB = 1 << 20, CONTEXT_BYTES = 544 * MIB, PAGE_BYTES = 4096,
                 STACK_BYTES = 256 << 10;
constexpr uint32_t MAX_THREADS = 1024;

using Kernel = std::function<void(void**)>;

template <class T>
T argument(const void* from) {
    T value;
    std::memcpy(&value, from, sizeof value);
    return value;
}

template <class... T, size_t... I>
Kernel unpacking(void (*kernel)(T...), std::index_sequence<I...>) {
    return [kernel](void** arguments) { kernel(argument<T>(arguments[I])...); };
}

template <class... T>
Kernel unpacking(void (*kernel)(T...)) {
    return unpacking(kernel, std::index_sequence_for<T...>{});
}

#define ONE(name) \
    { #name, unpacking(name) }
#define BOTH(name) ONE(name##_g1), ONE(name##_g2)

std::map<std::string, Kernel> kernels = {
    ONE(evaluate_short_rows),
    ONE(evaluate_long_rows),
    ONE(pad_rows),
    ONE(evaluate_narrow_rows),
    ONE(descend_from_narrow),
    ONE(climb_half_to_narrow),
    ONE(climb_whole_to_narrow),
    ONE(prepare_inner_twiddles),
    ONE(twisted_derivative),
    ONE(expand_sboxes),
    ONE(ntt_forward),
    ONE(ntt_inverse),
    ONE(matrix_ntt_forward),
    ONE(matrix_ntt_inverse),
    ONE(twiddle_matrices),
    ONE(twiddle_table),
    ONE(multiply),
    ONE(combine),
    ONE(bit_reverse),
    ONE(window_digits),
    ONE(halve_digits),
    ONE(pattern_digits),
    ONE(wide_points),
    ONE(count_prefixes),
    ONE(place_prefixes),
    ONE(move_entries),
    ONE(sort_tiles),
    ONE(merge_tiles),
    ONE(merge_lists),
    ONE(trial_coordinates),
    ONE(trial_entries),
    BOTH(accumulate),
    BOTH(merge_carries),
    BOTH(fold),
    BOTH(gather),
    BOTH(decode),
    BOTH(multiples),
    BOTH(probe),
    BOTH(add_chains),
    BOTH(add_duplicates),
    BOTH(add_repeats),
    ONE(ntt_derivative),
    ONE(encode_g1),
    ONE(scale_points),
    ONE(split_points),
    ONE(quarter_points),
    ONE(bit_reverse_points),
    ONE(sum_points),
};

enum State { RUNNING, AT_WARP_BARRIER, AT_BLOCK_BARRIER, FINISHED };

struct Fiber {
    jmp_buf resume;
    bool started;
    State state;
};

std::mutex device, memory;
std::map<uintptr_t, size_t> allocations;
Fiber fibers[MAX_THREADS];
jmp_buf scheduler;
std::function<void()> running;

void fiber_main() {
    for (;;) {
        running();
        fibers[threadIdx.x].state = FINISHED;
        end_turn();
    }
}

// Runs the thread in `threadIdx` until its next barrier or its end.
__noinline__ void take_turn() {
    if (_setjmp(scheduler)) return;
    Fiber& fiber = fibers[threadIdx.x];
    if (fiber.started) _longjmp(fiber.resume, 1);
    fiber.started = true;
    ucontext_t context;
    getcontext(&context);
    context.uc_stack = {std::malloc(STACK_BYTES), 0, STACK_BYTES};
    makecontext(&context, fiber_main, 0);
    setcontext(&context);
}

// Runs a warp until it has finished or waits for the block, and returns whether it waits.
bool run_warp(uint32_t first, uint32_t end) {
    for (;;) {
        uint32_t lanes_in[FINISHED + 1] = {};
        for (threadIdx.x = first; threadIdx.x < end; threadIdx.x++) {
            if (fibers[threadIdx.x].state == RUNNING) take_turn();
            lanes_in[fibers[threadIdx.x].state]++;
        }
        if (lanes_in[RUNNING] > 0) continue;
        if (lanes_in[AT_WARP_BARRIER] == 0) return lanes_in[AT_BLOCK_BARRIER] > 0;
        if (lanes_in[AT_WARP_BARRIER] < 32) {
            std::fputs("only part of a warp has come to an instruction that needs it all\n",
                       stderr);
            std::abort();
        }
        for (uint32_t t = first; t < end; t++) fibers[t].state = RUNNING;
    }
}

void run_block() {
    for (uint32_t t = 0; t < blockDim.x; t++) fibers[t].state = RUNNING;
    for (bool any_waits = true; any_waits;) {
        any_waits = false;
        for (uint32_t t = 0; t < blockDim.x; t += 32)
            any_waits |= run_warp(t, min(t + 32, blockDim.x));
        for (uint32_t t = 0; t < blockDim.x; t++) {
            if (fibers[t].state == AT_BLOCK_BARRIER) fibers[t].state = RUNNING;
        }
    }
}

template <class T>
int give(T* out, T value) {
    *out = value;
    return SUCCESS;
}

int handle(void** out) { return give<void*>(out, &device); }

std::vector<std::string> setting(const char* name, const char* otherwise) {
    const char* const value = std::getenv(name);
    std::istringstream list(value ? value : otherwise);
    std::vector<std::string> entries;
    for (std::string entry; std::getline(list, entry, ',');) entries.push_back(entry);
    return entries;
}

struct Gpu {
    int bus, capability;
};

// A GPU's UUID is its bus and then zeros.
std::vector<Gpu> visible_gpus() {
    std::vector<Gpu> all, visible;
    for (const std::string& entry : setting("EMULATED_GPUS", "1:90")) {
        all.push_back({std::stoi(entry), std::stoi(entry.substr(entry.find(':') + 1))});
    }
    if (!std::getenv("CUDA_VISIBLE_DEVICES")) return all;
    for (const std::string& entry : setting("CUDA_VISIBLE_DEVICES", "")) {
        int bus = -1;
        std::sscanf(entry.c_str(), "GPU-%2x", reinterpret_cast<unsigned*>(&bus));
        for (size_t i = 0; i < all.size(); i++) {
            if (all[i].bus == bus || entry == std::to_string(i)) visible.push_back(all[i]);
        }
    }
    return visible;
}

const std::vector<Gpu> gpus = visible_gpus();
// The GPU whose context was made last.
int opened;

int number(const char* name, const char* otherwise) {
    return std::stoi(setting(name, otherwise).at(0));
}

const size_t memory_bytes = number("EMULATED_MIB", "8192") * MIB;
// By this process, with its context.
size_t allocated_bytes;

size_t free_bytes(bool is_allocating) {
    size_t others = 0, sudden = 0;
    std::ifstream(setting("EMULATED_OTHERS", "/dev/null").at(0)) >> others >> sudden;
    const size_t used = allocated_bytes + (others + (is_allocating ? sudden : 0)) * MIB;
    return memory_bytes - min(used, memory_bytes);
}

// The milliseconds that kernels have taken.
double clock_time;

double time_of(const Kernel* kernel) {
    static const std::vector<std::string> times = setting("EMULATED_TIMES", "");
    for (const std::string& entry : times) {
        const size_t colon = entry.find(':');
        if (&kernels.at(entry.substr(0, colon)) == kernel)
            return std::stod(entry.substr(colon + 1));
    }
    return times.empty() ? 0 : 1;
}

// Whether a fat binary has machine code or PTX that a GPU can run. After the file's header, each
// entry has a header with its kind, that header's length, its code's length and its architecture.
bool serves(const char* fatbin, int capability) {
    constexpr uint16_t PTX = 1;
    const char* entry = fatbin + argument<uint16_t>(fatbin + 6);
    for (const char* const end = entry + argument<uint64_t>(fatbin + 8); entry < end;
         entry += argument<uint32_t>(entry + 4) + argument<uint64_t>(entry + 8)) {
        const int sm = argument<int>(entry + 28);
        const bool portable = argument<uint16_t>(entry) == PTX || sm / 10 == capability / 10;
        if (portable && sm <= capability) return true;
    }
    return false;
}

}  // namespace

__noinline__ void end_turn() {
    if (!_setjmp(fibers[threadIdx.x].resume)) _longjmp(scheduler, 1);
}

void __syncwarp() {
    fibers[threadIdx.x].state = AT_WARP_BARRIER;
    end_turn();
}

void __syncthreads() {
    fibers[threadIdx.x].state = AT_BLOCK_BARRIER;
    end_turn();
}

#define NOTHING(name) \
    int name() { return SUCCESS; }

extern "C" {

NOTHING(cuDevicePrimaryCtxRelease_v2)
NOTHING(cuDevicePrimaryCtxSetFlags_v2)
NOTHING(cuCtxSetCurrent)
NOTHING(cuCtxSetLimit)
NOTHING(cuModuleUnload)
NOTHING(cuFuncSetAttribute)
NOTHING(cuStreamSynchronize)
NOTHING(cuStreamWaitEvent)
NOTHING(cuStreamDestroy_v2)
NOTHING(cuEventSynchronize)

int cuInit() { return number("EMULATED_START_ERROR", "0"); }
int cuGetErrorString(int, const char** text) { return give(text, "an emulated error"); }
int cuDeviceGetCount(int* count) { return give(count, int(gpus.size())); }
int cuDeviceGet(int* out, int ordinal) { return give(out, ordinal); }
int cuDeviceGetName(char* name, int size) { return std::snprintf(name, size, "emulated") < 0; }
int cuStreamCreateWithPriority(void** stream) { return handle(stream); }
int cuEventCreate(double** event) { return give(event, new double()); }
int cuDeviceTotalMem_v2(size_t* total) { return give(total, memory_bytes); }
int cuMemAllocHost_v2(void** out, size_t bytes) { return give(out, std::malloc(bytes)); }

int cuDriverGetVersion(int* version) { return give(version, number("EMULATED_CUDA", "13090")); }

int cuEventRecord(double* event) {
    const std::lock_guard lock(memory);
    return give(event, clock_time);
}

int cuEventElapsedTime(float* milliseconds, const double* start, const double* end) {
    return give(milliseconds, float(*end - *start));
}

int cuEventDestroy_v2(double* event) {
    delete event;
    return SUCCESS;
}

int cuMemGetInfo_v2(size_t* free, size_t* total) {
    const std::lock_guard lock(memory);
    *total = memory_bytes;
    return give(free, free_bytes(false));
}

int cuDeviceGetAttribute(int* value, int attribute, int ordinal) {
    constexpr int PCI_BUS = 33, MAJOR = 75, MINOR = 76;
    const auto [bus, capability] = gpus.at(ordinal);
    if (bus == 0) return UNKNOWN;
    if (attribute == MAJOR) return give(value, capability / 10);
    if (attribute == MINOR) return give(value, capability % 10);
    return give(value, attribute == PCI_BUS ? bus : 1);
}

int cuDeviceGetUuid(uint8_t* uuid, int ordinal) {
    std::memset(uuid, 0, 16);
    return gpus.at(ordinal).bus == 0 ? UNKNOWN : give(uuid, uint8_t(gpus[ordinal].bus));
}

int cuDeviceGetUuid_v2(uint8_t* uuid, int ordinal) { return cuDeviceGetUuid(uuid, ordinal); }

int cuDevicePrimaryCtxRetain(void** context, int ordinal) {
    const std::lock_guard lock(device);
    if (const int error = number("EMULATED_OPEN_ERROR", "0")) return error;
    const std::lock_guard memory_lock(memory);
    if (allocated_bytes == 0 && free_bytes(true) < CONTEXT_BYTES) return OUT_OF_MEMORY;
    allocated_bytes = std::max(allocated_bytes, CONTEXT_BYTES);
    opened = ordinal;
    return handle(context);
}

int cuModuleLoadDataEx(void** module, const char* fatbin) {
    const std::lock_guard lock(device);
    const auto [bus, capability] = gpus.at(opened);
    return bus != 255 && serves(fatbin, capability) ? handle(module) : NO_BINARY_FOR_GPU;
}

int cuMemFreeHost(void* address) {
    std::free(address);
    return SUCCESS;
}

// An allocation ends at a page that faults, and starts with bytes that no kernel may rely on.
int cuMemAlloc_v2(uintptr_t* out, size_t bytes) {
    const size_t mapped = (bytes + PAGE_BYTES - 1) / PAGE_BYTES * PAGE_BYTES;
    const std::lock_guard lock(memory);
    if (mapped > free_bytes(true)) return OUT_OF_MEMORY;
    void* pages = mmap(nullptr, mapped + PAGE_BYTES, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) return OUT_OF_MEMORY;
    char* const end = static_cast<char*>(pages) + mapped;
    mprotect(end, PAGE_BYTES, PROT_NONE);
    std::memset(end - bytes, 0xa5, min(bytes, size_t(64) << 20));
    allocated_bytes += mapped;
    allocations[uintptr_t(end - bytes)] = mapped + PAGE_BYTES;
    return give(out, uintptr_t(end - bytes));
}

int cuMemFree_v2(uintptr_t address) {
    // As the driver does, this waits for the kernel that runs.
    const std::scoped_lock lock(device, memory);
    const auto allocation = allocations.extract(address);
    if (allocation.empty()) return INVALID_VALUE;
    allocated_bytes -= allocation.mapped() - PAGE_BYTES;
    return munmap(reinterpret_cast<void*>(address / PAGE_BYTES * PAGE_BYTES), allocation.mapped());
}

int cuMemsetD8Async(void* to, uint8_t value, size_t bytes) {
    std::memset(to, value, bytes);
    return SUCCESS;
}

int cuMemcpyHtoDAsync_v2(void* to, const void* from, size_t bytes) {
    std::memcpy(to, from, bytes);
    return SUCCESS;
}

int cuMemcpyDtoDAsync_v2(void* to, const void* from, size_t bytes) {
    return cuMemcpyHtoDAsync_v2(to, from, bytes);
}

int cuMemcpyDtoHAsync_v2(void* to, const void* from, size_t bytes) {
    return cuMemcpyHtoDAsync_v2(to, from, bytes);
}

int cuModuleGetFunction(Kernel** function, void*, const char* name) {
    const auto found = kernels.find(name);
    return found == kernels.end() ? NOT_FOUND : give(function, &found->second);
}

int cuLaunchKernel(Kernel* kernel, uint32_t grid_x, uint32_t grid_y, uint32_t, uint32_t block,
                   uint32_t, uint32_t, uint32_t, void*, void** arguments) {
    if (block == 0 || block > MAX_THREADS || grid_x == 0 || grid_y == 0 || grid_y > 65535) {
        return INVALID_VALUE;
    }
    const std::lock_guard lock(device);
    running = [=] { (*kernel)(arguments); };
    blockDim = {block, 1};
    gridDim = {grid_x, grid_y};
    for (blockIdx.y = 0; blockIdx.y < grid_y; blockIdx.y++) {
        for (blockIdx.x = 0; blockIdx.x < grid_x; blockIdx.x++) run_block();
    }
    const std::lock_guard clock_lock(memory);
    clock_time += time_of(kernel);
    return SUCCESS;
}

}  // extern "C"
