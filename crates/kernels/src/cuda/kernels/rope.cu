// Normalises and rotates queries and keys, and writes keys and values to the cache. A warp takes one head of one row.
#include "common.cuh"

// Mirrors attention.rs. Without a QK norm the weights are null.
struct Rotation {
  const float* table;  // [positions, cos | sin]
  const float *query_weight, *key_weight;
  float query_eps, key_eps;
};

template <int N, class T>
INLINE void rotate_and_write(const Layer& layer, const Rotation& rotation, const Row* rows, const T* qkv) {
  const u32 dim = layer.dim, half = dim / 2, num_heads = layer.num_query + 2 * layer.num_kv;
  const u32 head = (blockIdx.y * blockDim.x + threadIdx.x) / WARP, first = threadIdx.x % WARP * N;
  const Row row = rows[blockIdx.x];
  const bool is_query = head < layer.num_query, is_value = head >= layer.num_query + layer.num_kv;
  if (head >= num_heads || (!is_query && row.slot == NONE)) return;

  const T* from = qkv + (u64(blockIdx.x) * num_heads + head) * dim;
  T* to;
  if (is_query) {
    to = static_cast<T*>(layer.queries) + (u64(blockIdx.x) * layer.num_query + head) * dim;
  } else {
    const u32 kv_head = head - layer.num_query - (is_value ? layer.num_kv : 0);
    to = key_page<T>(layer, row.slot / PAGE, kv_head, dim) + ((is_value ? PAGE : 0) + row.slot % PAGE) * dim;
  }
  if (is_value) {
    for (u32 at = first; at < dim; at += WARP * N) store(to + at, load<N>(from + at));
    return;
  }

  const float* weight = is_query ? rotation.query_weight : rotation.key_weight;
  float scale = 1;
  if (weight) {
    float squares = 0;
    for (u32 at = first; at < dim; at += WARP * N) {
      const auto x = load<N>(from + at);
#pragma unroll
      for (int i = 0; i < N; i++) squares += x.at[i] * x.at[i];
    }
    scale = rsqrtf(warp_reduce(squares, Sum()) / dim + (is_query ? rotation.query_eps : rotation.key_eps));
  }

  const float* angles = rotation.table + u64(row.position) * dim;
  for (u32 at = first; at < half; at += WARP * N) {
    auto x = load<N>(from + at), y = load<N>(from + half + at);
    if (weight) {
      const auto x_gain = load<N>(weight + at), y_gain = load<N>(weight + half + at);
#pragma unroll
      for (int i = 0; i < N; i++) x.at[i] *= scale * x_gain.at[i], y.at[i] *= scale * y_gain.at[i];
    }
    const auto cos = load<N>(angles + at), sin = load<N>(angles + half + at);
#pragma unroll
    for (int i = 0; i < N; i++) {
      const float rotated = x.at[i] * cos.at[i] - y.at[i] * sin.at[i];
      y.at[i] = y.at[i] * cos.at[i] + x.at[i] * sin.at[i];
      x.at[i] = rotated;
    }
    store(to + at, x);
    store(to + half + at, y);
  }
}

#define ROPE(T)                                                                                                    \
  extern "C" __global__ void rotate_and_write_##T(Layer layer, Rotation rotation, const Row* rows, const T* qkv) { \
    if (layer.dim % 4 == 0) rotate_and_write<2>(layer, rotation, rows, qkv);                                       \
    else rotate_and_write<1>(layer, rotation, rows, qkv);                                                          \
  }
FOR_EACH_FORMAT(ROPE)
