// Runs CUDA kernels on the CPU, unchanged. Blocks run one after another, and a block's threads are fibres that
// switch only at a barrier or a warp's shuffle. It is stricter than a GPU: a barrier or shuffle that only some
// threads reach is an error, shared memory starts as NaN, and threads run backwards in every other block, so that
// a missing barrier is likely to show.
#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#define __global__
#define __device__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __shared__ static __attribute__((section("shared_memory")))

extern "C" __attribute__((weak, visibility("hidden"))) char __start_shared_memory[], __stop_shared_memory[];

struct Dimensions { unsigned x, y, z; };
static Dimensions threadIdx, blockIdx, blockDim, gridDim;

struct Half;
template <class T, int COUNT> struct Pack;

namespace emulation {
enum State { READY, AT_SHUFFLE, AT_BARRIER, DONE };
enum Outcome { FINISHED, DIVERGENT_SHUFFLE, DIVERGENT_BARRIER };

struct Fibre { jmp_buf place; bool exists; State state; unsigned long long offered, shown; };
static Fibre fibres[1024];
static jmp_buf scheduler;
static void (*body)(void **);
static void **arguments;
static bool vote;

// Unlike swapcontext, these jumps make no system call.
static __attribute__((noinline)) void pause(State state) {
    fibres[threadIdx.x].state = state;
    if (!_setjmp(fibres[threadIdx.x].place)) _longjmp(scheduler, 1);
}

static void serve() {
    for (;;) body(arguments), pause(DONE);
}

static __attribute__((noinline)) void resume(unsigned thread) {
    threadIdx.x = thread;
    if (_setjmp(scheduler)) return;
    if (fibres[thread].exists) _longjmp(fibres[thread].place, 1);
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack.ss_sp = malloc(start.uc_stack.ss_size = 1 << 16);
    makecontext(&start, serve, 0);
    fibres[thread].exists = true;
    setcontext(&start);
}

static unsigned count(unsigned first, unsigned n, State state) {
    unsigned found = 0;
    for (unsigned thread = first; thread < first + n; thread++) found += fibres[thread].state == state;
    return found;
}

static Outcome run_block(bool backwards) {
    const unsigned n = blockDim.x;
    if (__start_shared_memory) memset(__start_shared_memory, 0xff, __stop_shared_memory - __start_shared_memory);
    for (;;) {
        for (unsigned turn = 0; turn < n; turn += 32) {
            const unsigned first = backwards ? n - 32 - turn : turn;
            for (unsigned waiting = 32; waiting;) {
                for (unsigned lane = 0; lane < 32; lane++) fibres[first + lane].shown = fibres[first + lane].offered;
                for (unsigned lane = 0; lane < 32; lane++) resume(first + (backwards ? 31 - lane : lane));
                if ((waiting = count(first, 32, AT_SHUFFLE)) % 32) return DIVERGENT_SHUFFLE;
            }
        }
        if (count(0, n, DONE) == n) return FINISHED;
        if (count(0, n, AT_BARRIER) < n) return DIVERGENT_BARRIER;
        vote = false;
        for (unsigned thread = 0; thread < n; thread++) vote |= fibres[thread].offered != 0;
    }
}

template <class T> void offer(T value) {
    memcpy(&fibres[threadIdx.x].offered, &value, sizeof(T));
    pause(AT_SHUFFLE);
}

template <class T> T offer_of(unsigned lane) {
    T value;
    memcpy(&value, &fibres[threadIdx.x / 32 * 32 + lane].shown, sizeof(T));
    return value;
}

static float from_half(unsigned short bits) {
    _Float16 half;
    memcpy(&half, &bits, 2);
    return half;
}

static unsigned halves(float low, float high) {
    const _Float16 pair[2] = {_Float16(low), _Float16(high)};
    unsigned bits;
    memcpy(&bits, pair, 4);
    return bits;
}

// mma.m16n8k8: lane 4 g + t has elements k = 2 t and 2 t + 1 of rows g and g + 8 of A and of column g of B, and
// columns 2 t and 2 t + 1 of those rows of C.
static void add_product(float (&c)[4], unsigned upper, unsigned lower, unsigned right) {
    const unsigned g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int half = 0; half < 2; half++) {
        offer((unsigned long long)right << 32 | (half ? lower : upper));
        for (int j = 0; j < 2; j++)
            for (int k = 0; k < 8; k++) {
                const auto a = offer_of<unsigned long long>(4 * g + k / 2);
                const auto b = offer_of<unsigned long long>(4 * (2 * t + j) + k / 2) >> 32;
                c[2 * half + j] += from_half(a >> k % 2 * 16) * from_half(b >> k % 2 * 16);
            }
    }
}

// NumPy's letter for each parameter's type, after a * for a pointer or else a space.
template <class T> constexpr char letter = '?';
template <> constexpr char letter<int> = 'i';
template <> constexpr char letter<unsigned> = 'I';
template <> constexpr char letter<long long> = 'l';
template <> constexpr char letter<float> = 'f';
template <> constexpr char letter<double> = 'd';
template <> constexpr char letter<Half> = 'e';
template <class T> constexpr char letter<Pack<T, 1>> = letter<T>;
template <class T> constexpr char letter<const T> = letter<T>;
template <class T> constexpr char letter<T *> = letter<T>;
template <class T> constexpr char kind = ' ';
template <class T> constexpr char kind<T *> = '*';

template <class... Types> const char *signature(void (*)(Types...)) {
    static char text[2 * sizeof...(Types) + 1];
    char *next = text;
    ((*next++ = kind<Types>, *next++ = letter<Types>), ...);
    return text;
}

struct Call {  // braces evaluate from left to right
    template <class Kernel, class... Types> Call(Kernel kernel, Types... values) { kernel(values...); }
};
template <class... Types> void call(void (*kernel)(Types...), void **next) {
    Call{kernel, *static_cast<Types *>(*next++)...};
}

static int launch(void (*kernel)(void **), const Dimensions *grid, unsigned threads, void **values) {
    body = kernel, arguments = values, gridDim = *grid, blockDim = {threads, 1, 1};
    for (blockIdx.z = 0; blockIdx.z < gridDim.z; blockIdx.z++)
        for (blockIdx.y = 0; blockIdx.y < gridDim.y; blockIdx.y++)
            for (blockIdx.x = 0; blockIdx.x < gridDim.x; blockIdx.x++)
                if (const Outcome outcome = run_block(blockIdx.x % 2)) {
                    for (Fibre &fibre : fibres) fibre.exists = false;
                    return outcome;
                }
    return FINISHED;
}
}  // namespace emulation

static int __syncthreads_or(int condition) {
    emulation::fibres[threadIdx.x].offered = condition;
    emulation::pause(emulation::AT_BARRIER);
    return emulation::vote;
}

static void __syncthreads() { __syncthreads_or(0); }

template <class T> T __shfl_xor_sync(unsigned, T value, int flip) {
    emulation::offer(value);
    return emulation::offer_of<T>(threadIdx.x % 32 ^ flip);
}

#define EXPORTED extern "C" __attribute__((visibility("default")))
#define EXPORT(kernel)                                                                                      \
    EXPORTED const char *signature_##kernel() { return emulation::signature(kernel); }                      \
    EXPORTED int launch_##kernel(const Dimensions *grid, unsigned threads, void **values) {                 \
        return emulation::launch([](void **all) { emulation::call(kernel, all); }, grid, threads, values); \
    }
