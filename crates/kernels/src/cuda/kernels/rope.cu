// Normalises and rotates queries and keys, and writes keys and values to the cache. A warp takes one head of one row.
#include "common.cuh"

// Mirrors attention.rs. Without a QK norm the weights are null.
struct Rotation {
  const float* table;  // [positions, cos | sin], `width` wide
  const u32* axes;     // The coordinate that each pair turns by, or null for the first.
  const float *query_weight, *key_weight;
  float query_eps, key_eps, value_eps;
  u32 has_value_norm, width;
  u32 distance;   // From one element of a pair to the other.
  u32 num_heads;  // Queries, and then keys and values unless they are an earlier layer's.
  u32 first_key, first_value, query_stride, input_width;  // Where heads lie in a row.
};

// [warps, dim]
extern __shared__ __align__(8) float heads[];

INLINE void normalise(float* x, u32 dim, const float* weight, float eps) {
  float squares = 0;
  for (u32 at = threadIdx.x % WARP; at < dim; at += WARP) squares += x[at] * x[at];
  const float scale = rsqrtf(warp_reduce(squares, Sum()) / dim + eps);
  for (u32 at = threadIdx.x % WARP; at < dim; at += WARP) x[at] *= scale * (weight ? weight[at] : 1);
  __syncwarp();
}

INLINE void rotate(float* x, const Rotation& rotation, const Row& row) {
  const u32 half = rotation.width / 2, distance = rotation.distance;
  for (u32 at = threadIdx.x % WARP; at < half; at += WARP) {
    // An index that is known only now would put the row in local memory.
    const u32 axis = rotation.axes ? rotation.axes[at] : 0;
    const u32 along = axis == 0 ? row.coordinates[0] : axis == 1 ? row.coordinates[1] : row.coordinates[2];
    const float* angles = rotation.table + u64(along) * rotation.width;
    const float first = x[at], second = x[distance + at], cos = angles[at], sin = angles[half + at];
    x[at] = first * cos - second * sin;
    x[distance + at] = second * cos + first * sin;
  }
  __syncwarp();
}

template <class To, class From>
INLINE void copy_head(To* to, const From* from, u32 dim) {
  for (u32 at = threadIdx.x % WARP * 2; at < dim; at += WARP * 2) store(to + at, load<2>(from + at));
}

INLINE void quantize(u8* to, float* scale, const float* x, u32 dim) {
  float largest = 0;
  for (u32 at = threadIdx.x % WARP; at < dim; at += WARP) largest = fmaxf(largest, fabsf(x[at]));
  largest = warp_reduce(largest, Max());
  const float factor = 127 / fmaxf(largest, 1e-30f);
  for (u32 at = threadIdx.x % WARP; at < dim; at += WARP) to[at] = u8(rintf(x[at] * factor) + BYTE_ZERO);
  if (threadIdx.x % WARP == 0) *scale = largest / 127;
}

template <class T>
INLINE void rotate_and_write(const Layer& layer, const Rotation& rotation, const T* qkv) {
  const u32 dim = layer.dim;
  const u32 head = (blockIdx.y * blockDim.x + threadIdx.x) / WARP;
  const Row row = layer.rows[blockIdx.x];
  const bool is_query = head < layer.num_query, is_value = head >= layer.num_query + layer.num_kv;
  if (head >= rotation.num_heads || (!is_query && row.table == NONE)) return;
  // Asked for early, so that it arrives while the head is rotated.
  const u32 block = is_query ? 0 : layer.block_of(row.table, row.position);

  float* x = heads + threadIdx.x / WARP * dim;
  const u32 kv_head = head - layer.num_query - (is_value ? layer.num_kv : 0), token = row.position % PAGE;
  const u32 column = is_query ? head * rotation.query_stride : (is_value ? rotation.first_value : rotation.first_key) + kv_head * dim;
  copy_head(x, qkv + u64(blockIdx.x) * rotation.input_width + column, dim);
  __syncwarp();
  if (!is_value) {
    const float* weight = is_query ? rotation.query_weight : rotation.key_weight;
    if (weight) normalise(x, dim, weight, is_query ? rotation.query_eps : rotation.key_eps);
    rotate(x, rotation, row);
  } else if (rotation.has_value_norm) {
    normalise(x, dim, nullptr, rotation.value_eps);
  }
  if (is_query) {
    return copy_head(static_cast<T*>(layer.queries) + (u64(blockIdx.x) * layer.num_query + head) * dim, x, dim);
  }
  u8* page = layer.key_page(block, kv_head) + (is_value ? layer.page_bytes : 0);
  if (layer.is_int8) quantize(page + token * dim, reinterpret_cast<float*>(page + PAGE * dim) + token, x, dim);
  else copy_head(reinterpret_cast<T*>(page) + token * dim, x, dim);
}

#define ROPE(T)                                                                                   \
  extern "C" __global__ void rotate_and_write_##T(Layer layer, Rotation rotation, const T* qkv) { \
    rotate_and_write(layer, rotation, qkv);                                                       \
  }
FOR_EACH_FORMAT(ROPE)
