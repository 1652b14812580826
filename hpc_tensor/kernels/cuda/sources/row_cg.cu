// Preconditioned conjugate gradient for the row problem, step for step as in kernels/cpu/row_cg.py. A DENSE problem
// has a shared matrix and no biases.
//
// A block of 1 to MOST_WARPS warps takes a row. Each of its teams holds every vector in registers, and they take
// turns with the entries. Sums give all threads the same bits, so that they all take the same branches.

constexpr int MOST_WARPS = 8;
constexpr int N_PACKS = (WIDTH / PACK + LANES - 1) / LANES, OWN = N_PACKS * PACK, SIZE = OWN + BIASED;

#define EACH(i) _Pragma("unroll") for (int i = 0; i < SIZE; i++)

struct Vector { real at[SIZE]; };  // a lane's columns, then the bias, which every lane has

__device__ __forceinline__ int column_of(int i) { return (i / PACK * LANES + threadIdx.x % LANES) * PACK + i % PACK; }

// Returns the vector whose unknown j is `element(j)`, with zeros as padding.
template <class F> __device__ __forceinline__ Vector vector_of(F element) {
    Vector v;
    EACH(i) v.at[i] = i == OWN ? element(RANK) : column_of(i) < RANK ? element(column_of(i)) : real(0);
    return v;
}

// Returns the vector with this `bias` whose packs are `pack(first column)`.
template <class F> __device__ __forceinline__ Vector packs_of(F pack, real bias) {
    Vector v;
    v.at[SIZE - 1] = bias;
#pragma unroll
    for (int p = 0; p < OWN; p += PACK) {
        const Pack<real> own = column_of(p) < WIDTH ? pack(column_of(p)) : splat(0);
#pragma unroll
        for (int i = 0; i < PACK; i++) v.at[p + i] = own.at[i];
    }
    return v;
}

__device__ __forceinline__ real dot(const Vector &a, const Vector &b) {
    real sum = 0;
#pragma unroll
    for (int i = 0; i < OWN; i++) sum += a.at[i] * b.at[i];
    return sum_lanes<1, LANES>(sum) + (BIASED ? a.at[SIZE - 1] * b.at[SIZE - 1] : 0);
}

typedef real Spare[SIZE * LANES];  // of shared memory, one for each warp

__device__ __forceinline__ void sum_teams(Vector &v, Spare *spare) {
    EACH(i) v.at[i] = sum_lanes<LANES, 32>(v.at[i]);
    if (blockDim.x == 32) return;
    const int lane = threadIdx.x % LANES;
    __syncthreads();
    if (threadIdx.x % 32 < LANES) EACH(i) spare[threadIdx.x / 32][i * LANES + lane] = v.at[i];
    __syncthreads();
    EACH(i) v.at[i] = 0;
#pragma unroll 1
    for (unsigned warp = 0; warp < blockDim.x / 32; warp++) EACH(i) v.at[i] += spare[warp][i * LANES + lane];
}

// Returns the product of a symmetric (RANK, WIDTH) matrix and a vector that has no bias.
__device__ __forceinline__ Vector times(const real *matrix, const Vector &v, Spare *spare) {
    __syncthreads();
    if (threadIdx.x < LANES) EACH(i) spare[0][column_of(i)] = v.at[i];
    __syncthreads();
    Vector sum = {};
#pragma unroll 2
    for (int j = threadIdx.x / LANES; j < RANK; j += blockDim.x / LANES) {
        const Vector line = packs_of([&](int column) { return load(matrix + j * WIDTH + column); }, 0);
        EACH(i) sum.at[i] += spare[0][j] * line.at[i];
    }
    sum_teams(sum, spare);
    return sum;
}

// Calls `visit(entry, z, counts)` for this team's entries. A warp must shuffle together, so a team that has run out
// takes the last entry again, with `counts` false.
template <class F>
__device__ __forceinline__ void for_entries(const Entries &entries, int64 begin, int64 end, F visit) {
#pragma unroll 2
    for (int64 first = begin + threadIdx.x / 32 * (32 / LANES); first < end; first += blockDim.x / LANES) {
        const int64 wanted = first + threadIdx.x % 32 / LANES, entry = wanted < end ? wanted : end - 1;
        visit(entry, packs_of([&](int column) { return entries.z(entry, column); }, 1), wanted < end);
    }
}

// Improves `own_rows[rows[n]]` in place. `sums[n]` gets its objective, and the prior's part of that.
extern "C" __global__ void __launch_bounds__(32 * MOST_WARPS, 1) improve(
    ENTRY_PARAMETERS, PRIOR_PARAMETERS, const int64 *__restrict__ starts, const int64 *__restrict__ rows,
    const real *__restrict__ inverse, const real *__restrict__ shifts, int steps, real *own_rows, real *own_biases,
    double *__restrict__ sums) {
    __shared__ Spare spare[MOST_WARPS];
    __shared__ double errors[MOST_WARPS];
    const Entries entries = {ENTRY_ARGUMENTS};
    const Prior prior = {PRIOR_ARGUMENTS};
    const int64 row = rows[blockIdx.x], begin = starts[row], end = starts[row + 1];

    Vector x = vector_of([&](int j) { return j < RANK ? own_rows[row * WIDTH + j] : own_biases[row]; });
    Vector r = {}, jacobi = {}, bx = {};
    double value = 0;
    for_entries(entries, begin, end, [&](int64 entry, const Vector &z, bool counts) {
        const real w = counts ? entries.w(entry) : 0, drawn = counts ? pull : 0;
        const real s = dot(z, x), miss = entries.y(entry) - s, force = w * miss + drawn;
        EACH(i) r.at[i] += force * z.at[i], jacobi.at[i] += w * z.at[i] * z.at[i];
        value += w * miss * miss - 2 * drawn * s;
    });
    value = sum_lanes<LANES, 32>(value);
    if (threadIdx.x % 32 == 0) errors[threadIdx.x / 32] = value;
    sum_teams(r, spare);
    if (DENSE) bx = times(shared, x, spare);
    else sum_teams(jacobi, spare);

    const Vector diagonal = vector_of([&](int j) { return prior.diagonal(row, j); });
    const auto linears = [&] { return vector_of([&](int j) { return prior.pull_on(row, j); }); };
    const auto penalty = [&] {
        Vector v = linears();
        EACH(i) v.at[i] = bx.at[i] + diagonal.at[i] * x.at[i] - 2 * v.at[i];
        return dot(x, v);
    };
    value = penalty();
    Vector p = linears(), mp = {};
    EACH(i) {
        r.at[i] += p.at[i] - bx.at[i] - diagonal.at[i] * x.at[i];
        const real curvature = jacobi.at[i] + diagonal.at[i];
        jacobi.at[i] = curvature > 0 ? 1 / curvature : 0, p.at[i] = 0;
    }
    real last = 1, least = 0;
    for (int step = 0; step < steps; step++) {
        Vector q, bp = {}, ap = {};
        if (DENSE) q = times(inverse, r, spare);
        else EACH(i) q.at[i] = jacobi.at[i] * r.at[i];
        const real rho = dot(q, r), beta = step ? rho / last : 0;
        if (!(rho > least)) break;
        least = least > EPSILON * EPSILON * rho ? least : EPSILON * EPSILON * rho, last = rho;
        EACH(i) p.at[i] = q.at[i] + beta * p.at[i], mp.at[i] = r.at[i] + beta * mp.at[i];
        for_entries(entries, begin, end, [&](int64 entry, const Vector &z, bool counts) {
            const real force = dot(z, p) * (counts ? entries.w(entry) : 0);
            EACH(i) ap.at[i] += force * z.at[i];
        });
        sum_teams(ap, spare);
        if (DENSE) {
            bp = packs_of([&](int column) { return load(shifts + column); }, 0);
            EACH(i) bp.at[i] = mp.at[i] - bp.at[i] * p.at[i];
        }
        EACH(i) ap.at[i] += bp.at[i] + diagonal.at[i] * p.at[i];
        const real curvature = dot(ap, p), alpha = rho / curvature;
        if (!(curvature > 0)) break;
        EACH(i) x.at[i] += alpha * p.at[i], bx.at[i] += alpha * bp.at[i], r.at[i] -= alpha * ap.at[i];
        value -= alpha * rho;
    }

    const real part = penalty();
    __syncthreads();
    if (threadIdx.x < LANES) EACH(i) if (i < OWN && column_of(i) < RANK) own_rows[row * WIDTH + column_of(i)] = x.at[i];
    if (threadIdx.x > 0) return;
    if (BIASED) own_biases[row] = x.at[SIZE - 1];
    for (unsigned warp = 0; warp < blockDim.x / 32; warp++) value += errors[warp];
    sums[2 * int64(blockIdx.x)] = value, sums[2 * int64(blockIdx.x) + 1] = part;
}
