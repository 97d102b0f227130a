// What the products share: how a block's warps divide one, and what happens to a sum before it is written.
#pragma once

#include "tensor_core.cuh"

// These mirror low_rank.rs and plan/runs.rs, which describe them.
constexpr u32 MAX_RANKS = 4096;
constexpr u32 RUN_ROWS = 8;
struct Factors {
  const void *a, *b;
  const float* scale;
  u32 rank, num_ranks, second_part, third_part, fourth_part, num_outputs;
};
struct Run {
  const Factors* table;
  u32 row, num_rows;
};
struct Updates {
  const Run* runs;
  const Factors* const* tables;
  const Factors* only;
  float* reduced;
  u32 matrix, num_rows;

  INLINE Run run(u32 index) const {
    return runs ? runs[index] : Run{only, index * RUN_ROWS, min(RUN_ROWS, num_rows - index * RUN_ROWS)};
  }
  INLINE Factors factors(const Factors* table) const { return table ? table[matrix] : Factors{}; }
  INLINE Factors factors_of_row(u32 row) const { return factors(tables ? tables[row] : only); }
};

// Mirrors product.rs.
struct Outputs {
  void* to;           // [rows, stride]
  const float* bias;  // one for each row of the whole matrix, or null
  Updates updates;
  u32 num_rows, num_outputs, stride;
  u32 first_output;  // Where these weights start in the whole matrix.
  u32 is_f32;        // The format of `to`, which is otherwise that of the inputs.
  Gate gate;         // With one, the weights are [gate | up, outputs].

  // Turns `W x` into `(W x + B A x) * scale + bias`, for one matrix row and up to ROWS rows that share their factors.
  template <class T, u32 ROWS>
  INLINE void complete(float (&sums)[ROWS], const Factors& factors, u32 row, u32 count, u32 matrix_row) const {
    const u32 output = first_output + matrix_row;
    if (output < factors.num_outputs) {
      const u32 part = (output >= factors.second_part) + (output >= factors.third_part) + (output >= factors.fourth_part);
      const T* b = static_cast<const T*>(factors.b) + u64(output) * factors.rank;
      const float* reduced = updates.reduced + u64(row) * MAX_RANKS + part * factors.rank;
      const float scale = factors.scale ? factors.scale[output] : 1;
#pragma unroll 2
      for (u32 at = 0; at < factors.rank; at += 8) {
        const auto weights = load<8>(b + at);
#pragma unroll
        for (u32 r = 0; r < ROWS; r++) {
          if (r >= count) continue;
          const auto inputs = load<8>(reduced + r * MAX_RANKS + at);
#pragma unroll
          for (u32 i = 0; i < 8; i++) sums[r] += weights.at[i] * inputs.at[i];
        }
      }
#pragma unroll
      for (u32 r = 0; r < ROWS; r++) sums[r] *= scale;
    }
#pragma unroll
    for (u32 r = 0; r < ROWS; r++) sums[r] += bias ? bias[output] : 0;
  }

  template <class T>
  INLINE void write(u32 row, u32 output, float value) const {
    if (is_f32) static_cast<float*>(to)[u64(row) * stride + output] = value;
    else static_cast<T*>(to)[u64(row) * stride + output] = T(value);
  }
};

// A weight is read once, so it should not push the rows out of the L1 cache.
INLINE uint4 load_once(const void* from) {
  uint4 x;
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "l"(from));
  return x;
}

constexpr u32 MAX_PRODUCT_WARPS = 8;

// The rows that a block takes in a product with one matrix: the first of `count`, as many as it has room for.
struct NextRows {
  static constexpr u32 first_matrix_row = 0;
  u32 first, count;

  INLINE NextRows(u32 block_rows, const Outputs& outputs) : first(blockIdx.x * block_rows), count(outputs.num_rows - first) {}
  // Where one of them is in the input, and in the outputs.
  INLINE u32 input(u32 index) const { return first + index; }
  INLINE u32 output(u32 index) const { return first + index; }
};

// [warps, TILES * GROUPS, WARP]
extern __shared__ float4 warp_sums[];

// A lane's part in a block that takes TILES tiles of 16 matrix rows, for GROUPS groups of 8 rows of the input.
//
// The matrix is the left operand of `mma`, and goes from memory straight into registers. A lane does not hold the inputs
// that `mma` expects of it, but a sum has no order, and the lane takes the same inputs of the rows. The block's warps
// share its outputs and divide the inputs. An output's sum does not depend on the other rows.
//
// Grid: (blocks of rows, blocks of outputs), so that the blocks which read the same weights run together.
template <class T, u32 TILES, u32 GROUPS>
struct Sums {
  float own[TILES * GROUPS][4] = {};

  // A lane sums two matrix rows of a tile: two outputs, or the gate and the up of one.
  static INLINE u32 output_of(const Outputs& outputs, u32 tile, u32 half) {
    const u32 within = threadIdx.x % WARP / 4, index = blockIdx.y * TILES + tile;
    return outputs.gate ? index * 8 + within : index * 16 + half * 8 + within;
  }

  // Spare rows, of the matrix and of the input, repeat the last one.
  static INLINE u32 matrix_row(const Outputs& outputs, u32 tile, u32 half) {
    return min(output_of(outputs, tile, half), outputs.num_outputs - 1) + (outputs.gate ? half * outputs.num_outputs : 0);
  }

  template <class Rows>
  static INLINE u32 input_row(const Rows& rows, u32 group) {
    return rows.input(min(group * 8 + threadIdx.x % WARP / 4, rows.count - 1));
  }

  // Adds eight inputs of this lane.
  INLINE void add(u32 tile, u32 group, uint4 top, uint4 bottom, uint4 inputs) {
    multiply_add<T>(own[tile * GROUPS + group], {top.x, bottom.x, top.y, bottom.y}, inputs.x, inputs.y);
    multiply_add<T>(own[tile * GROUPS + group], {top.z, bottom.z, top.w, bottom.w}, inputs.z, inputs.w);
  }

  // Adds up the warps' sums, completes them and writes them. The whole block calls it.
  template <class Rows>
  INLINE void finish(const Rows& rows, const Outputs& outputs) const {
    const u32 warp = threadIdx.x / WARP, num_warps = blockDim.x / WARP, lane = threadIdx.x % WARP;
#pragma unroll
    for (u32 i = 0; i < TILES * GROUPS; i++) {
      warp_sums[(warp * TILES * GROUPS + i) * WARP + lane] = {own[i][0], own[i][1], own[i][2], own[i][3]};
    }
    __syncthreads();
    // A lane holds two neighbouring rows of the input, and each goes to a warp of its own where there are enough.
#pragma unroll 1
    for (u32 task = warp; task < 2 * TILES * GROUPS; task += num_warps) {
      const u32 i = task / 2, tile = i / GROUPS;
      const u32 index = i % GROUPS * 8 + lane % 4 * 2 + task % 2;
      if (index >= rows.count) continue;
      const u32 row = rows.output(index);
      const Factors factors = outputs.updates.factors_of_row(row);
      float top[1] = {}, bottom[1] = {};
      for (u32 from = 0; from < num_warps; from++) {
        const float4 sum = warp_sums[(from * TILES * GROUPS + i) * WARP + lane];
        top[0] += task % 2 ? sum.y : sum.x, bottom[0] += task % 2 ? sum.w : sum.z;
      }
      outputs.complete<T>(top, factors, row, 1, matrix_row(outputs, tile, 0));
      outputs.complete<T>(bottom, factors, row, 1, matrix_row(outputs, tile, 1));
      const u32 upper = output_of(outputs, tile, 0), lower = output_of(outputs, tile, 1);
      if (upper >= outputs.num_outputs) continue;
      outputs.write<T>(row, upper, outputs.gate ? apply_gate(outputs.gate, top[0], bottom[0]) : top[0]);
      if (!outputs.gate && lower < outputs.num_outputs) outputs.write<T>(row, lower, bottom[0]);
    }
  }
};
