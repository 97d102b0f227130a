// What the kernels share: number formats, vector access, reductions, and the records of a step.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cfloat>
#include <cmath>

using u32 = unsigned;
using u64 = unsigned long long;
// Named as candle names them, because a kernel's name ends in its format.
using bf16 = __nv_bfloat16;
using f16 = __half;
using f32 = float;

#define FOR_EACH_FORMAT(define) define(bf16) define(f16) define(f32)
#define INLINE __device__ __forceinline__

constexpr u32 WARP = 32;
constexpr u32 ALL_LANES = 0xffffffff;
constexpr u32 NONE = 0xffffffff;
// Tokens in a KV block. One head's keys or values of a block are a page.
constexpr u32 PAGE = 16;

// These three mirror plan.rs, which describes them.
struct Row {
  u32 position, slot, table;
};
struct Tile {
  u32 row, num_rows, position, table;
};
struct Split {
  u32 row, context_len, table, index, count;
};

// Mirrors attention.rs.
struct Layer {
  void* cache;    // [blocks, kv heads, key | value, PAGE, dim]
  void* queries;  // [rows, query heads, dim], rotated
  void* output;   // [rows, query heads, dim]
  const u32* tables;
  u32 num_query, num_kv, dim;
  float scale;  // log2(e) / sqrt(dim), so that the softmax is in base 2
};

// The keys of one head in one block. Its values follow them.
template <class T>
INLINE T* key_page(const Layer& layer, u32 block, u32 kv_head, u32 dim) {
  return static_cast<T*>(layer.cache) + (u64(block) * layer.num_kv + kv_head) * (2 * PAGE * dim);
}

template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T at[N];
};

template <int N, class T>
INLINE Vector<float, N> load(const T* from) {
  const Vector<T, N> stored = *reinterpret_cast<const Vector<T, N>*>(from);
  Vector<float, N> x;
#pragma unroll
  for (int i = 0; i < N; i++) x.at[i] = float(stored.at[i]);
  return x;
}

template <int N, class T>
INLINE void store(T* to, const Vector<float, N>& x) {
  Vector<T, N> stored;
#pragma unroll
  for (int i = 0; i < N; i++) stored.at[i] = T(x.at[i]);
  *reinterpret_cast<Vector<T, N>*>(to) = stored;
}

INLINE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

struct Sum {
  template <class V>
  INLINE V operator()(V a, V b) const { return a + b; }
};
struct Max {
  template <class V>
  INLINE V operator()(V a, V b) const { return max(a, b); }
};
struct Min {
  template <class V>
  INLINE V operator()(V a, V b) const { return min(a, b); }
};

// Reduces within each aligned group of LANES lanes. All of them get the same bits.
template <u32 LANES = WARP, class V, class Op>
INLINE V warp_reduce(V value, Op op) {
#pragma unroll
  for (u32 distance = LANES / 2; distance > 0; distance /= 2) {
    value = op(value, __shfl_xor_sync(ALL_LANES, value, distance));
  }
  return value;
}

// Reduces over a block of whole warps, in a fixed order. Every thread gets the result.
template <class V, class Op>
INLINE V block_reduce(V value, Op op, V identity) {
  __shared__ V of_warp[WARP];
  const u32 lane = threadIdx.x % WARP;
  value = warp_reduce(value, op);
  __syncthreads();  // The previous reduction may still be being read.
  if (lane == 0) of_warp[threadIdx.x / WARP] = value;
  __syncthreads();
  return warp_reduce(lane < blockDim.x / WARP ? of_warp[lane] : identity, op);
}
