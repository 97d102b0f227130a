// A few rows times a matrix of 16-bit floats, which is as fast as the matrix can be read.
#pragma once

#include "product.cuh"

// The inputs that a warp loads with one instruction, and how many of those it has in flight for each matrix row.
constexpr u32 STEP = 32, STEPS = 4;

template <class T, u32 TILES, u32 GROUPS, class Rows>
INLINE void gemv(const T* weight, const T* input, u32 num_inputs, const Rows& own_rows, const Outputs& outputs) {
  Sums<T, TILES, GROUPS> sums;
  weight += u64(own_rows.first_matrix_row) * num_inputs;
  const T *weights[2 * TILES], *rows[GROUPS];
#pragma unroll
  for (u32 i = 0; i < 2 * TILES; i++) weights[i] = weight + u64(sums.matrix_row(outputs, i / 2, i % 2)) * num_inputs;
#pragma unroll
  for (u32 i = 0; i < GROUPS; i++) rows[i] = input + u64(sums.input_row(own_rows, i)) * num_inputs;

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
  sums.finish(own_rows, outputs);
}
