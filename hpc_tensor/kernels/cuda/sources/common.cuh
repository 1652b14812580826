// What every kernel is compiled with, after the #define lines that specialise it:
//   REAL   float or double: what is summed and stored
//   HALF   1 if gathered rows are in half precision
//   WIDTH  columns of a stored row, a whole number of packs
//   LANES  threads in a team, a power of two: they read one row together, a pack each
// It includes no header, so NVRTC alone can compile it.

typedef REAL real;
typedef long long int64;

constexpr unsigned WHOLE_WARP = 0xffffffffu;
constexpr int PACK = 16 / sizeof(real);
constexpr real EPSILON = sizeof(real) == 8 ? 2.220446049250313e-16 : 1.1920928955078125e-7;

// Neighbouring elements that one instruction loads.
template <class T, int COUNT = PACK> struct alignas(sizeof(T) * COUNT < 16 ? sizeof(T) * COUNT : 16) Pack {
    T at[COUNT];
};

struct Half { unsigned short bits; };

#ifdef __CUDACC__
__device__ __forceinline__ float widen(Half half) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(half.bits));
    return value;
}
#else
inline float widen(Half half) { return emulation::from_half(half.bits); }
#endif
__device__ __forceinline__ real widen(Pack<real, 1> one) { return one.at[0]; }

#if HALF
typedef Half gathered;
#else
typedef Pack<real, 1> gathered;
#endif

template <int COUNT = PACK, class T> __device__ __forceinline__ Pack<T, COUNT> load(const T *first) {
    return *reinterpret_cast<const Pack<T, COUNT> *>(first);
}

__device__ __forceinline__ void store(real *first, Pack<real> pack) { *reinterpret_cast<Pack<real> *>(first) = pack; }

// Multiplies `z` by the pack of a factor's row that starts at `column`.
__device__ __forceinline__ void multiply(Pack<real> &z, const gathered *factor, unsigned row, int column) {
    const Pack<gathered> pack = load(factor + int64(row) * WIDTH + column);
#pragma unroll
    for (int i = 0; i < PACK; i++) z.at[i] *= widen(pack.at[i]);
}

__device__ __forceinline__ Pack<real> splat(real value) {
    Pack<real> pack;
#pragma unroll
    for (int i = 0; i < PACK; i++) pack.at[i] = value;
    return pack;
}

// Sums over the lanes whose numbers differ in the bits from FROM to below TO. They all get the same bits.
template <int FROM, int TO, class T> __device__ __forceinline__ T sum_lanes(T value) {
#pragma unroll
    for (int flip = FROM; flip < TO; flip *= 2) value += __shfl_xor_sync(WHOLE_WARP, value, flip);
    return value;
}
