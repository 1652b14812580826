// Eigenvectors of a small positive semi-definite matrix S, in one block and with no call on the host, by one-sided
// Jacobi rotations (Hestenes, J. SIAM 6(1), 1958). Pairs of rows of `products` = V S are turned until all are
// orthogonal, and the rows of `vectors` = V with them. A warp takes a pair, and the pairs follow a round robin.

constexpr int MOST_SWEEPS = 40;

__device__ __forceinline__ void rotate(double *a, double *b, int n, double cosine, double sine) {
    for (int k = threadIdx.x % 32; k < n; k += 32) {
        const double first = a[k], second = b[k];
        a[k] = cosine * first - sine * second, b[k] = sine * first + cosine * second;
    }
}

// `products` starts as S and `vectors` as the identity, both (n, n).
extern "C" __global__ void __launch_bounds__(1024) diagonalise(double *products, double *vectors, int n) {
    const int last = (n + 1) / 2 * 2 - 1;  // of the players; for odd n, whoever meets this one rests
    double rounding = 0;
    for (int k = 0; k < n; k++) rounding += EPSILON * products[k * n + k];
    for (int sweep = 0; sweep < MOST_SWEEPS; sweep++) {
        int turned = 0;
        for (int turn = 0; turn < last; turn++) {
            __syncthreads();
            for (int pair = threadIdx.x / 32; 2 * pair < last; pair += blockDim.x / 32) {
                const int p = (turn + pair) % last, q = pair ? (turn + last - pair) % last : last;
                if (q == n) continue;
                double *a = products + p * n, *b = products + q * n, aa = 0, bb = 0, ab = 0;
                for (int k = threadIdx.x % 32; k < n; k += 32) aa += a[k] * a[k], bb += b[k] * b[k], ab += a[k] * b[k];
                aa = sum_lanes<1, 32>(aa), bb = sum_lanes<1, 32>(bb), ab = sum_lanes<1, 32>(ab);
                if (!(fabs(ab) > 4 * EPSILON * sqrt(aa * bb) && aa + bb > rounding * rounding)) continue;
                const double ratio = (bb - aa) / (2 * ab);
                const double tangent = copysign(1.0, ratio) / (fabs(ratio) + sqrt(1 + ratio * ratio));
                const double cosine = 1 / sqrt(1 + tangent * tangent);
                rotate(a, b, n, cosine, cosine * tangent);
                rotate(vectors + p * n, vectors + q * n, n, cosine, cosine * tangent);
                turned = 1;
            }
        }
        if (!__syncthreads_or(turned)) return;
    }
}
