// Low-rank updates of single rows, each with an adapter of its own: two launches serve a step however many it mixes.
#include "common.cuh"

constexpr u32 MAX_ROWS = 64;

// These three mirror low_rank.rs, which describes them.
struct Part {
  const void* b;
  const float* scale;
  u32 first_output, num_outputs, first_rank, rank;
};
struct Update {
  const void* a;
  const Part* parts;
  u32 num_parts, rank, row;
};
struct Updates {
  Update of[MAX_ROWS];
};

template <int N, class T>
INLINE float own_products(const T* a, const T* x, u32 len) {
  float sum = 0;
#pragma unroll 4
  for (u32 at = threadIdx.x * N; at < len; at += blockDim.x * N) {
    const auto left = load<N>(a + at), right = load<N>(x + at);
#pragma unroll
    for (int i = 0; i < N; i++) sum += left.at[i] * right.at[i];
  }
  return sum;
}

// Grid: (the largest rank, updates). `reduced` is [updates, the largest rank].
template <class T>
INLINE void reduce(const Update update, const T* x, u32 num_inputs, float* reduced) {
  if (blockIdx.x >= update.rank) return;
  const T* a = static_cast<const T*>(update.a) + u64(blockIdx.x) * num_inputs;
  const float sum = block_reduce(BY_WIDTH(num_inputs, own_products, a, x + u64(update.row) * num_inputs, num_inputs), Sum(), 0.0f);
  if (threadIdx.x == 0) reduced[blockIdx.y * gridDim.x + blockIdx.x] = sum;
}

// Grid: (blocks of outputs, updates), with a thread for each output.
template <class T, class Output>
INLINE void expand(const Update update, const float* reduced, u32 max_rank, Output* output, u32 width) {
  const u32 column = blockIdx.x * blockDim.x + threadIdx.x;
  for (u32 index = 0; index < update.num_parts; index++) {
    const Part part = update.parts[index];
    const u32 own = column - part.first_output;
    if (own >= part.num_outputs) continue;
    const T* b = static_cast<const T*>(part.b) + u64(own) * part.rank;
    const float* from = reduced + blockIdx.y * max_rank + part.first_rank;
    Output& result = output[u64(update.row) * width + column];
    float sum = 0;
    for (u32 i = 0; i < part.rank; i++) sum += float(b[i]) * from[i];
    result = Output((float(result) + sum) * (part.scale ? part.scale[own] : 1));
  }
}

#define LOW_RANK(T)                                                                                                \
  extern "C" __global__ void low_rank_reduce_##T(const Updates updates, const T* x, u32 num_inputs,                \
                                                 float* reduced) {                                                 \
    reduce(updates.of[blockIdx.y], x, num_inputs, reduced);                                                        \
  }                                                                                                                \
  extern "C" __global__ void low_rank_expand_##T(const Updates updates, const float* reduced, u32 max_rank,        \
                                                 void* output, u32 width, u32 is_f32) {                            \
    if (is_f32) expand<T>(updates.of[blockIdx.y], reduced, max_rank, static_cast<float*>(output), width);          \
    else expand<T>(updates.of[blockIdx.y], reduced, max_rank, static_cast<T*>(output), width);                     \
  }
FOR_EACH_FORMAT(LOW_RANK)
