// What the kernels share: number formats, vector access, reductions, and the records of a step.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cfloat>
#include <cmath>

using u8 = unsigned char;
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

// These three mirror plan/attention.rs, which describes them.
struct Row {
  u32 position, table, first_partial, num_partials, reach, coordinates[3];
};
struct Tile {
  u32 members, num_rows, table, start, end, partial;
};
struct Split {
  u32 row, num_rows, context_len, table, first_page, index, count, partial;
};

// Mirrors attention.rs.
struct Layer {
  u8* cache;      // This layer's part of block 0: [kv heads, key | value, page_bytes]
  void* queries;  // [rows, query heads, dim], rotated
  void* output;   // [rows, query heads, dim]
  // [partial results, query heads, dim + 2]: a weighted sum of values, then the highest score and the total weight.
  float* partials;
  const Row* rows;
  // Each sequence's blocks, by page and then by cache group. It points at this layer's group.
  const u32* tables;
  const float* sinks;  // one for each query head, or null
  u64 block_bytes;
  u32 num_cache_groups;
  u32 num_query, num_kv, dim;
  float scale;  // times log2(e), so that the softmax is in base 2
  u32 window;   // A row sees this many keys, its own the last. It is below 2^31.
  u32 page_bytes;
  // A page is [PAGE, dim] floats. In 8 bits it is as many bytes, each BYTE_ZERO above its number, and then an f32 scale
  // for each token.
  u32 is_int8;
  u32 sees_ahead;

  // The position after the last key that a row sees.
  INLINE u32 end_of(const Row& row) const { return sees_ahead ? row.reach : row.position + 1; }

  // The block of a position, in the table that starts at `table`.
  INLINE u32 block_of(u32 table, u32 position) const { return tables[table + position / PAGE * num_cache_groups]; }

  // The keys of one head in one block. The page of its values follows.
  INLINE u8* key_page(u32 block, u32 kv_head) const { return cache + block * block_bytes + kv_head * 2 * page_bytes; }

  // What a head's weighted sum of values is multiplied by, once it has seen all its keys.
  INLINE float inverse_total(u32 head, float highest, float total) const {
    return 1 / (total + (sinks ? exp2f(sinks[head] * float(M_LOG2E) - highest) : 0));
  }

  INLINE float* partial(u32 index, u32 head) const { return partials + (u64(index) * num_query + head) * (dim + 2); }

  // The first key that a row sees, if its own is the last of `context_len`.
  INLINE u32 first_key(u32 context_len) const { return context_len - min(context_len, window); }
};
constexpr float BYTE_ZERO = 128;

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

// Calls a function whose first template argument is the elements that it moves at a time.
#define BY_WIDTH(width, function, ...) ((width) % 8 == 0 ? function<8>(__VA_ARGS__) : function<1>(__VA_ARGS__))

INLINE float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

INLINE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

// Mirrors pointwise.rs.
enum Gate : u32 { NO_GATE, SILU, GELU, CLAMPED_SWIGLU };

// GELU is in its tanh form, which is also x times a sigmoid.
INLINE float apply_gate(Gate gate, float x, float up) {
  // Unlike fminf, a comparison passes a NaN on.
  if (gate == CLAMPED_SWIGLU) x = x > 7 ? 7 : x, up = (up > 7 ? 7 : up < -7 ? -7 : up) + 1;
  const float z = x * (gate == GELU ? 1.5957691216f + 0.0713548163f * x * x : gate == CLAMPED_SWIGLU ? 1.702f : 1);
  return __fdividef(x, 1 + __expf(-z)) * up;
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
