// MTTKRP over entries sorted by row, with N_OTHERS other modes.
//
// A team takes SPAN entries whatever their rows, so a long row takes many blocks and short rows share a warp. Only a
// span's first row can have begun earlier. Its sum is set aside as a seam, and `add_seams` sums those in the same
// way, level by level. No two teams of a launch write one row, so there are no atomics and a result repeats exactly.

struct Span {
    int64 number, begin, end;
    int column;

    __device__ explicit Span(int64 n_entries) {
        number = (int64(blockIdx.x) * blockDim.x + threadIdx.x) / LANES;
        column = (blockIdx.y * LANES + threadIdx.x % LANES) * PACK;
        begin = number * SPAN;
        end = column >= WIDTH ? 0 : begin + SPAN < n_entries ? begin + SPAN : n_entries;
    }
};

template <bool ADD> struct RowSum {
    real *out, *seam;  // this lane's columns; `seam` is null once it is written, or if there is only one span
    unsigned row;
    Pack<real> sum;

    __device__ RowSum(const Span &span, int64 n_entries, unsigned first_row, real *rows, real *seams)
        : out(rows + span.column), seam(n_entries > SPAN ? seams + span.number * WIDTH + span.column : nullptr),
          row(first_row), sum(splat(0)) {}

    __device__ __forceinline__ void add_here(const Pack<real> &term) {
#pragma unroll
        for (int i = 0; i < PACK; i++) sum.at[i] += term.at[i];
    }

    __device__ __forceinline__ void flush() {
        real *place = seam ? seam : out + int64(row) * WIDTH;
        if (ADD && !seam) add_here(load(place));
        store(place, sum);
        seam = nullptr;
    }

    __device__ __forceinline__ void add(unsigned its_row, const Pack<real> &term) {
        if (its_row != row) flush(), row = its_row, sum = splat(0);
        add_here(term);
    }
};

// `out` starts as zeros. The arrays of entries are padded with zeros to `stride`, a multiple of four.
extern "C" __global__ void __launch_bounds__(256, 2) mttkrp(
    const unsigned *__restrict__ rows, const unsigned *__restrict__ others, const real *__restrict__ values,
    int has_values, int64 nnz, int64 stride, const gathered *__restrict__ f0, const gathered *__restrict__ f1,
    const gathered *__restrict__ f2, const gathered *__restrict__ f3, const gathered *__restrict__ f4,
    const gathered *__restrict__ f5, const gathered *__restrict__ f6, real *__restrict__ out,
    real *__restrict__ seams) {
    const gathered *const factors[] = {f0, f1, f2, f3, f4, f5, f6};
    const Span span(nnz);
    if (span.begin >= span.end) return;
    RowSum<false> sum(span, nnz, rows[span.begin], out, seams);
    for (int64 entry = span.begin; entry < span.end; entry += 4) {
        // Four entries' rows are on their way at once.
        const Pack<unsigned, 4> own = load<4>(rows + entry);
        Pack<real, 4> value = {{1, 1, 1, 1}};
        if (has_values) value = load<4>(values + entry);
        Pack<real> z[4] = {splat(value.at[0]), splat(value.at[1]), splat(value.at[2]), splat(value.at[3])};
#pragma unroll
        for (int mode = 0; mode < N_OTHERS; mode++) {
            const Pack<unsigned, 4> index = load<4>(others + mode * stride + entry);
#pragma unroll
            for (int n = 0; n < 4; n++) multiply(z[n], factors[mode], index.at[n], span.column);
        }
#pragma unroll
        for (int n = 0; n < 4; n++)
            if (entry + n < span.end) sum.add(own.at[n], z[n]);
    }
    sum.flush();
}

// Term n belongs to the row of entry n * step.
extern "C" __global__ void __launch_bounds__(256) add_seams(
    const unsigned *__restrict__ rows, int64 step, const real *__restrict__ terms, int64 n_terms,
    real *__restrict__ out, real *__restrict__ seams) {
    const Span span(n_terms);
    if (span.begin >= span.end) return;
    RowSum<true> sum(span, n_terms, rows[span.begin * step], out, seams);
    for (int64 n = span.begin; n < span.end; n++) sum.add(rows[n * step], load(terms + n * WIDTH + span.column));
    sum.flush();
}
