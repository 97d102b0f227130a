// A few rows times a matrix of 16-bit floats, which is as fast as the matrix can be read.
//
// The matrix is the left operand of `mma`, and goes from memory straight into registers, 16 bytes a lane. Those are not
// the inputs that `mma` expects of that lane, but a sum has no order, and the lane takes the same inputs of the rows.
// A block's warps share its outputs and divide the inputs. An output's sum does not depend on the other rows.
#include "tensor_core.cuh"

constexpr u32 MAX_WARPS = 8;
// The inputs that a warp loads with one instruction, and how many of those it has in flight for each matrix row.
constexpr u32 STEP = 32, STEPS = 4;

// Mirrors gemv.rs.
struct Product {
  const void* weight;  // [outputs, inputs]. With a gate, [gate | up, outputs, inputs].
  const void* x;       // [rows, inputs]
  const float* bias;   // one for each row of `weight`, or null
  void* output;        // [rows, stride]
  u32 num_rows, num_inputs, num_outputs, stride;
  u32 is_f32;  // The format of `output`, which is otherwise that of `x`.
  Gate gate;
};

// [warps, TILES * GROUPS, WARP]
extern __shared__ float4 sums[];

// A weight is read once, so it should not push the rows out of the L1 cache.
INLINE uint4 load_once(const void* from) {
  uint4 x;
  asm volatile("ld.global.nc.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)
               : "l"(from));
  return x;
}

// A block takes TILES tiles of 16 matrix rows, for GROUPS groups of 8 rows of `x`. It has TILES * GROUPS warps or more.
template <class T, u32 TILES, u32 GROUPS>
INLINE void gemv(const Product& p) {
  const u32 warp = threadIdx.x / WARP, num_warps = blockDim.x / WARP, lane = threadIdx.x % WARP;
  // A lane sums two matrix rows of a tile: two outputs, or the gate and the up of one.
  const auto output_of = [&](u32 tile, u32 half) {
    return (blockIdx.x * TILES + tile) * (p.gate ? 8 : 16) + (p.gate ? 0 : 8 * half) + lane / 4;
  };
  const auto matrix_row = [&](u32 tile, u32 half) {
    return min(output_of(tile, half), p.num_outputs - 1) + (p.gate ? half * p.num_outputs : 0);
  };

  const T *weights[2 * TILES], *rows[GROUPS];
#pragma unroll
  for (u32 i = 0; i < 2 * TILES; i++) weights[i] = static_cast<const T*>(p.weight) + u64(matrix_row(i / 2, i % 2)) * p.num_inputs;
#pragma unroll
  for (u32 i = 0; i < GROUPS; i++) rows[i] = static_cast<const T*>(p.x) + min(8 * i + lane / 4, p.num_rows - 1) * p.num_inputs;

  float own[TILES * GROUPS][4] = {};
  for (u32 start = warp * STEPS * STEP; start < p.num_inputs; start += num_warps * STEPS * STEP) {
    uint4 w[STEPS][2 * TILES] = {}, x[STEPS][GROUPS] = {};
#pragma unroll
    for (u32 step = 0; step < STEPS; step++) {
      const u32 input = start + step * STEP + lane % 4 * 8;
      if (input >= p.num_inputs) continue;
#pragma unroll
      for (u32 i = 0; i < 2 * TILES; i++) w[step][i] = load_once(weights[i] + input);
#pragma unroll
      for (u32 i = 0; i < GROUPS; i++) x[step][i] = __ldg(reinterpret_cast<const uint4*>(rows[i] + input));
    }
#pragma unroll
    for (u32 step = 0; step < STEPS; step++) {
#pragma unroll
      for (u32 i = 0; i < TILES * GROUPS; i++) {
        const uint4 top = w[step][i / GROUPS * 2], bottom = w[step][i / GROUPS * 2 + 1], row = x[step][i % GROUPS];
        multiply_add<T>(own[i], {top.x, bottom.x, top.y, bottom.y}, row.x, row.y);
        multiply_add<T>(own[i], {top.z, bottom.z, top.w, bottom.w}, row.z, row.w);
      }
    }
  }

#pragma unroll
  for (u32 i = 0; i < TILES * GROUPS; i++) {
    sums[(warp * TILES * GROUPS + i) * WARP + lane] = {own[i][0], own[i][1], own[i][2], own[i][3]};
  }
  __syncthreads();
  if (warp >= TILES * GROUPS) return;
  const u32 tile = warp / GROUPS;
  const float top_bias = p.bias ? p.bias[matrix_row(tile, 0)] : 0, bottom_bias = p.bias ? p.bias[matrix_row(tile, 1)] : 0;
  float top[2] = {top_bias, top_bias}, bottom[2] = {bottom_bias, bottom_bias};
  for (u32 from = 0; from < num_warps; from++) {
    const float4 sum = sums[(from * TILES * GROUPS + warp) * WARP + lane];
    top[0] += sum.x, top[1] += sum.y, bottom[0] += sum.z, bottom[1] += sum.w;
  }
#pragma unroll
  for (u32 i = 0; i < 2; i++) {
    const u32 row = warp % GROUPS * 8 + lane % 4 * 2 + i;
    const auto write = [&](u32 output, float value) {
      if (row >= p.num_rows || output >= p.num_outputs) return;
      if (p.is_f32) static_cast<float*>(p.output)[row * p.stride + output] = value;
      else static_cast<T*>(p.output)[row * p.stride + output] = T(value);
    };
    if (p.gate) write(output_of(tile, 0), apply_gate(p.gate, top[i], bottom[i]));
    else write(output_of(tile, 0), top[i]), write(output_of(tile, 1), bottom[i]);
  }
}

// Named by a block's matrix rows and the most rows of `x`.
#define GEMV(T, MATRIX_ROWS, ROWS)                                                                                 \
  extern "C" __global__ void __launch_bounds__(MAX_WARPS * WARP) gemv_##MATRIX_ROWS##x##ROWS##_##T(Product p) {    \
    gemv<T, MATRIX_ROWS / 16, ROWS / 8>(p);                                                                        \
  }
#define GEMVS(T) GEMV(T, 16, 8) GEMV(T, 16, 16) GEMV(T, 32, 8) GEMV(T, 32, 16)
GEMVS(bf16)
GEMVS(f16)
