// Adapters' low-rank updates. Which rows have which adapter is data in the step's upload, so one graph serves any mix.
//
// `low_rank_reduce` computes `A x`. Our own products add `B A x` before they write a sum, and after cuBLAS
// `low_rank_finish` does.
#include "product.cuh"

constexpr u32 REDUCE_WARPS = 16;
// The ranks of a block. There are few, so that more multiprocessors share the reading of `A`.
constexpr u32 RANKS = 8;
constexpr u32 STEP = 32, STEPS = 8;

// `a` is the block's first rank, `x` the run's first row, and `reduced` where their product goes.
template <class T>
INLINE void reduce_on_tensor_cores(const T* a, const T* x, u32 num_rows, u32 num_inputs, float* reduced) {
  __shared__ float2 of_warp[REDUCE_WARPS][WARP];
  const u32 warp = threadIdx.x / WARP, lane = threadIdx.x % WARP;
  a += u64(lane / 4) * num_inputs, x += u64(min(lane / 4, num_rows - 1)) * num_inputs;
  Sums<T, 1, 1> sums;
  for (u32 start = warp * STEPS * STEP; start < num_inputs; start += REDUCE_WARPS * STEPS * STEP) {
    uint4 weights[STEPS] = {}, inputs[STEPS] = {};
#pragma unroll
    for (u32 step = 0; step < STEPS; step++) {
      const u32 at = start + step * STEP + lane % 4 * 8;
      if (at >= num_inputs) continue;
      weights[step] = load_once(a + at), inputs[step] = __ldg(reinterpret_cast<const uint4*>(x + at));
    }
#pragma unroll
    for (u32 step = 0; step < STEPS; step++) sums.add(0, 0, weights[step], uint4{}, inputs[step]);
  }
  __syncthreads();  // The sums of the previous ranks may still be being read.
  of_warp[warp][lane] = {sums.own[0][0], sums.own[0][1]};
  __syncthreads();
  const u32 row = lane % 4 * 2 + warp;
  if (warp >= 2 || row >= num_rows) return;
  float sum = 0;
#pragma unroll
  for (u32 from = 0; from < REDUCE_WARPS; from++) sum += warp ? of_warp[from][lane].y : of_warp[from][lane].x;
  reduced[row * MAX_RANKS + lane / 4] = sum;
}

// For f32, and for widths that no vector divides. A warp takes one rank of one row.
template <class T>
INLINE void reduce_plainly(const T* a, const T* x, u32 num_rows, u32 num_inputs, float* reduced) {
  for (u32 task = threadIdx.x / WARP; task < num_rows * RANKS; task += REDUCE_WARPS) {
    const u32 row = task / RANKS, rank = task % RANKS;
    float sum = 0;
    for (u32 at = threadIdx.x % WARP; at < num_inputs; at += WARP) {
      sum += float(a[u64(rank) * num_inputs + at]) * float(x[u64(row) * num_inputs + at]);
    }
    sum = warp_reduce(sum, Sum());
    if (threadIdx.x % WARP == 0) reduced[row * MAX_RANKS + rank] = sum;
  }
}

// Grid: (any, runs).
template <class T>
INLINE void reduce(const Updates& updates, const T* x, u32 num_inputs) {
  const Run run = updates.run(blockIdx.y);
  const Factors factors = updates.factors(run.table);
  x += u64(run.row) * num_inputs;
  for (u32 rank = blockIdx.x * RANKS; rank < factors.num_ranks; rank += gridDim.x * RANKS) {
    const T* a = static_cast<const T*>(factors.a) + u64(rank) * num_inputs;
    float* reduced = updates.reduced + u64(run.row) * MAX_RANKS + rank;
    if constexpr (!std::is_same_v<T, f32>) {
      if (num_inputs % 8 == 0) {
        reduce_on_tensor_cores(a, x, run.num_rows, num_inputs, reduced);
        continue;
      }
    }
    reduce_plainly(a, x, run.num_rows, num_inputs, reduced);
  }
}

// Grid: (blocks of outputs, runs), with a thread for each output. `products` has the outputs' format, and without a gate
// it may be the outputs.
template <class T>
INLINE void finish(const void* products, u32 stride, const Outputs& outputs) {
  const Run run = outputs.updates.run(blockIdx.y);
  const u32 output = blockIdx.x * blockDim.x + threadIdx.x;
  if (run.num_rows == 0 || output >= outputs.num_outputs) return;
  const Factors factors = outputs.updates.factors(run.table);
  const auto completed = [&](float (&sums)[RUN_ROWS], u32 matrix_row) {
#pragma unroll
    for (u32 r = 0; r < RUN_ROWS; r++) {
      if (r >= run.num_rows) continue;
      const u64 at = u64(run.row + r) * stride + matrix_row;
      sums[r] = outputs.is_f32 ? static_cast<const float*>(products)[at] : float(static_cast<const T*>(products)[at]);
    }
    outputs.complete<T>(sums, factors, run.row, run.num_rows, matrix_row);
  };
  float sums[RUN_ROWS] = {}, ups[RUN_ROWS] = {};
  completed(sums, output);
  if (outputs.gate) completed(ups, outputs.num_outputs + output);
#pragma unroll
  for (u32 r = 0; r < RUN_ROWS; r++) {
    if (r >= run.num_rows) continue;
    outputs.write<T>(run.row + r, output, outputs.gate ? apply_gate(outputs.gate, sums[r], ups[r]) : sums[r]);
  }
}

#define LOW_RANK(T)                                                                                    \
  extern "C" __global__ void __launch_bounds__(REDUCE_WARPS * WARP, 1)                                 \
      low_rank_reduce_##T(Updates updates, const T* x, u32 num_inputs) {                               \
    reduce(updates, x, num_inputs);                                                                    \
  }                                                                                                    \
  extern "C" __global__ void low_rank_finish_##T(const void* products, u32 stride, Outputs outputs) {  \
    finish<T>(products, stride, outputs);                                                              \
  }
FOR_EACH_FORMAT(LOW_RANK)
