// A few rows times a matrix of 16-bit floats, which is as fast as the matrix can be read.
#include "product.cuh"

// The inputs that a warp loads with one instruction, and how many of those it has in flight for each matrix row.
constexpr u32 STEP = 32, STEPS = 4;

template <class T, u32 TILES, u32 GROUPS>
INLINE void gemv(const T* weight, const T* input, u32 num_inputs, const Outputs& outputs) {
  Sums<T, TILES, GROUPS> sums;
  const T *weights[2 * TILES], *rows[GROUPS];
#pragma unroll
  for (u32 i = 0; i < 2 * TILES; i++) weights[i] = weight + u64(sums.matrix_row(outputs, i / 2, i % 2)) * num_inputs;
#pragma unroll
  for (u32 i = 0; i < GROUPS; i++) rows[i] = input + sums.input_row(outputs, i) * num_inputs;

  for (u32 start = threadIdx.x / WARP * STEPS * STEP; start < num_inputs; start += blockDim.x / WARP * STEPS * STEP) {
    uint4 w[STEPS][2 * TILES] = {}, x[STEPS][GROUPS] = {};
#pragma unroll
    for (u32 step = 0; step < STEPS; step++) {
      const u32 at = start + step * STEP + threadIdx.x % 4 * 8;
      if (at >= num_inputs) continue;
#pragma unroll
      for (u32 i = 0; i < 2 * TILES; i++) w[step][i] = load_once(weights[i] + at);
#pragma unroll
      for (u32 i = 0; i < GROUPS; i++) x[step][i] = __ldg(reinterpret_cast<const uint4*>(rows[i] + at));
    }
#pragma unroll
    for (u32 step = 0; step < STEPS; step++) {
#pragma unroll
      for (u32 i = 0; i < TILES * GROUPS; i++) {
        const u32 tile = i / GROUPS, group = i % GROUPS;
        sums.add(tile, group, w[step][2 * tile], w[step][2 * tile + 1], x[step][group]);
      }
    }
  }
  sums.finish(outputs);
}

// Named by a block's matrix rows and its rows of the input.
#define GEMV(T, MATRIX_ROWS, ROWS)                                                                    \
  extern "C" __global__ void __launch_bounds__(MAX_PRODUCT_WARPS * WARP)                              \
      gemv_##MATRIX_ROWS##x##ROWS##_##T(const T* weight, const T* x, u32 num_inputs, Outputs outputs) { \
    gemv<T, MATRIX_ROWS / 16, ROWS / 8>(weight, x, num_inputs, outputs);                              \
  }
#define GEMVS(T) GEMV(T, 16, 8) GEMV(T, 16, 16) GEMV(T, 32, 8) GEMV(T, 32, 16)
GEMVS(bf16)
GEMVS(f16)
