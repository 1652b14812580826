// Exact solves of the row problem, one row a block of THREADS.
//
// BATCH entries at a time are gathered into shared memory, and each thread sums a 4 x 4 tile of Σ w z zᵀ in
// registers. The system is then factorised in shared memory, or in global memory where it is too large (IN_SHARED 0).
// A system is a packed lower triangle of order N + 1, whose last row is the right-hand side and then Σ w y².

constexpr int N_ELEMENTS = (N + 1) * (N + 2) / 2;
constexpr int SIDE = (N + 2 + 3) / 4 * 4, N_TILES = (SIDE / 4) * (SIDE / 4 + 1) / 2;

// The block's threads share a loop. Each has a turn or two, so unrolling would only cost registers.
#define IN_TURNS(i, begin, end) _Pragma("unroll 1") for (int i = (begin) + threadIdx.x; i < (end); i += THREADS)

__device__ __forceinline__ int place(int i, int j) { return i * (i + 1) / 2 + j; }

// An entry's `plain` row is (z, any 1, y), and its `weighted` row is (w z, any w, w y + pull, w y).
struct alignas(16) Panel { real plain[BATCH][SIDE], weighted[BATCH][SIDE]; };

__device__ __forceinline__ void gather(const Entries &entries, int64 first, int count, Panel &panel) {
    constexpr int N_PACKS = (RANK + PACK - 1) / PACK;
    for (int task = threadIdx.x; task < count * N_PACKS; task += THREADS) {
        const int n = task / N_PACKS, column = task % N_PACKS * PACK;
        const Pack<real> z = entries.z(first + n, column);
        const real w = entries.w(first + n);
#pragma unroll
        for (int i = 0; i < PACK; i++)
            if (column + i < RANK) panel.plain[n][column + i] = z.at[i], panel.weighted[n][column + i] = w * z.at[i];
    }
    IN_TURNS(n, 0, count) {
        const real w = entries.w(first + n), y = entries.y(first + n);
        if (BIASED) panel.plain[n][RANK] = 1, panel.weighted[n][RANK] = w;
        panel.plain[n][N] = y, panel.weighted[n][N] = w * y + entries.pull, panel.weighted[n][N + 1] = w * y;
    }
}

// The panels' spare columns are never written. What they give falls outside the system.
__device__ __forceinline__ void sum_system(const Entries &entries, int64 begin, int64 end, Panel &panel, real *system) {
#pragma unroll 1
    for (int first_tile = 0; first_tile < N_TILES; first_tile += THREADS) {
        const bool has_tile = first_tile + threadIdx.x < N_TILES;
        int top = 0, left = 4 * (first_tile + threadIdx.x);
        while (left > top) top += 4, left -= top;
        real tile[4][4] = {};
        for (int64 first = begin; first < end; first += BATCH) {
            const int count = end - first < BATCH ? end - first : BATCH;
            __syncthreads();
            gather(entries, first, count, panel);
            __syncthreads();
            for (int n = 0; n < count * has_tile; n++) {
                const Pack<real, 4> down = load<4>(&panel.weighted[n][top]), across = load<4>(&panel.plain[n][left]);
#pragma unroll
                for (int k = 0; k < 16; k++) tile[k / 4][k % 4] += down.at[k / 4] * across.at[k % 4];
            }
        }
#pragma unroll
        for (int k = 0; k < 16; k++) {
            const int i = top + k / 4, j = left + k % 4;
            if (j < N ? j <= i && i <= N : j == N && i == N + 1) system[place(j < N ? i : N, j)] = tile[k / 4][k % 4];
        }
    }
}

// Writes the system of each span of entries.
extern "C" __global__ void __launch_bounds__(THREADS, 1) sum_parts(
    ENTRY_PARAMETERS, const int64 *__restrict__ spans, real *__restrict__ parts) {
    __shared__ Panel panel;
    const int64 part = blockIdx.x;
    sum_system({ENTRY_ARGUMENTS}, spans[2 * part], spans[2 * part + 1], panel, parts + part * N_ELEMENTS);
}

// Cholesky's method, which also substitutes forwards. `inverses` holds floors at first, and then the reciprocals of
// L's diagonal. A pivot at or below its floor gets 0, so that a singular system stays finite.
__device__ __forceinline__ void factorise(real *system, real *inverses) {
#pragma unroll 1
    for (int j = 0; j < N; j++) {
        __syncthreads();
        const real least = inverses[j];
        IN_TURNS(i, j, N + 1) {
            real rest = system[place(i, j)];
            for (int k = 0; k < j; k++) rest -= system[place(i, k)] * system[place(j, k)];
            system[place(i, j)] = rest;
        }
        __syncthreads();
        const real pivot = system[place(j, j)], inverse = pivot > least ? 1 / sqrt(pivot) : 0;
        IN_TURNS(i, j + 1, N + 1) system[place(i, j)] *= inverse;
        if (threadIdx.x == 0) inverses[j] = inverse;
    }
    __syncthreads();
}

// Turns `v` into L⁻ᵀ v.
__device__ __forceinline__ void substitute_back(const real *system, const real *inverses, real *v) {
#pragma unroll 1
    for (int j = N - 1; j > 0; j--) {
        __syncthreads();
        IN_TURNS(i, 0, j) v[i] -= system[place(j, i)] * (v[j] * inverses[j]);
    }
    __syncthreads();
    IN_TURNS(j, 0, N) v[j] *= inverses[j];
    __syncthreads();
}

// Solves `own_rows[rows[n]]`, from its entries or else from `parts[order[part_starts[n] : part_starts[n + 1]]]`.
// Each warp writes to `sums[n]` its share of the objective, and of the prior's part of that.
extern "C" __global__ void __launch_bounds__(THREADS, 1) solve(
    ENTRY_PARAMETERS, PRIOR_PARAMETERS, const int64 *__restrict__ starts, const int64 *__restrict__ rows, int64 n_rows,
    int has_parts, const real *__restrict__ parts, const int64 *__restrict__ part_starts,
    const int64 *__restrict__ order, int has_noise, const real *__restrict__ noise, int has_variances,
    real *__restrict__ variances, int has_curvatures, real *__restrict__ curvatures, real *scratch, real *own_rows,
    real *own_biases, double *__restrict__ sums) {
    __shared__ Panel panel;
    __shared__ real nearby[IN_SHARED ? N_ELEMENTS : 1], inverses[N], right[N], x[N];
    real *system = IN_SHARED ? nearby : scratch + int64(blockIdx.x) * N_ELEMENTS;
    const Prior prior = {PRIOR_ARGUMENTS};
    for (int64 n = blockIdx.x; n < n_rows; n += gridDim.x) {
        const int64 row = rows[n];
        __syncthreads();
        if (!has_parts) sum_system({ENTRY_ARGUMENTS}, starts[row], starts[row + 1], panel, system);
        IN_TURNS(k, 0, N_ELEMENTS * has_parts) {
            real sum = 0;
            for (int64 part = part_starts[n]; part < part_starts[n + 1]; part++)
                sum += parts[order[part] * N_ELEMENTS + k];
            system[k] = sum;
        }
        __syncthreads();
        IN_TURNS(j, 0, N) {
            if (has_curvatures) curvatures[row * N + j] = system[place(j, j)];
            for (int i = j; i < N && shared_width; i++) system[place(i, j)] += shared[i * shared_width + j];
            inverses[j] = (system[place(j, j)] += prior.diagonal(row, j)) * (16 * EPSILON);
            right[j] = system[place(N, j)] += prior.pull_on(row, j);
        }
        factorise(system, inverses);

        if (has_variances) {  // the squared lengths of the rows of L⁻ᵀ
#pragma unroll 1
            for (int k = 0; k < N; k++) {
                IN_TURNS(j, 0, N) x[j] = j == k;
                substitute_back(system, inverses, x);
                IN_TURNS(j, 0, N)
                    variances[row * N + j] = (k ? variances[row * N + j] : 0) + x[j] * x[j];
            }
        }
        double objective = threadIdx.x ? 0 : system[place(N, N)], penalty = 0;
        IN_TURNS(j, 0, N) {
            const real push = has_noise ? noise[row * N + j] : 0;
            x[j] = system[place(N, j)] + push;
            objective += double(push) * x[j];
        }
        substitute_back(system, inverses, x);
        IN_TURNS(j, 0, N) {
            real force = prior.diagonal(row, j) * x[j] - 2 * prior.pull_on(row, j);
#pragma unroll 1
            for (int i = 0; i < N && shared_width; i++) force += shared[i * shared_width + j] * x[i];
            objective -= double(x[j]) * right[j], penalty += double(x[j]) * force;
            (j < RANK ? own_rows[row * WIDTH + j] : own_biases[row]) = x[j];
        }
        objective = sum_lanes<1, 32>(objective), penalty = sum_lanes<1, 32>(penalty);
        double *own = sums + 2 * (n * (THREADS / 32) + threadIdx.x / 32);
        if (threadIdx.x % 32 == 0) own[0] = objective, own[1] = penalty;
    }
}
