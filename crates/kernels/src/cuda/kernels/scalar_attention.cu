// Paged attention without tensor cores, for f32 and for any head size. A row's result does not depend on its batch.
#include "common.cuh"

// [query | output | one weight for each thread]
extern __shared__ float scratch[];

// Grid: (rows, query heads). Each thread scores one key of a chunk, then sums its own columns of the chunk's values.
template <class T>
INLINE void attend(const Layer& layer) {
  const Row row = layer.rows[blockIdx.x];
  const u32 dim = layer.dim, kv_head = blockIdx.y / (layer.num_query / layer.num_kv);
  const u32 context_len = row.table == NONE ? 0 : layer.end_of(row);
  const u64 offset = (u64(blockIdx.x) * layer.num_query + blockIdx.y) * dim;
  // The keys are page 0 and the values page 1.
  const auto element = [&](u32 token, u32 page, u32 at) {
    const u8* from = layer.key_page(layer.block_of(row.table, token), kv_head) + page * layer.page_bytes;
    at += token % PAGE * dim;
    if (!layer.is_int8) return float(reinterpret_cast<const T*>(from)[at]);
    return (from[at] - BYTE_ZERO) * reinterpret_cast<const float*>(from + PAGE * dim)[token % PAGE];
  };
  float *query = scratch, *output = query + dim, *weights = output + dim;
  for (u32 at = threadIdx.x; at < dim; at += blockDim.x) {
    query[at] = float(static_cast<const T*>(layer.queries)[offset + at]);
    output[at] = 0;
  }
  __syncthreads();

  float highest = -FLT_MAX, total = 0;
  for (u32 start = layer.first_key(row.position + 1); start < context_len; start += blockDim.x) {
    const u32 num_keys = min(blockDim.x, context_len - start);
    float score = -INFINITY;
    if (threadIdx.x < num_keys) {
      float product = 0;
      for (u32 at = 0; at < dim; at++) product += query[at] * element(start + threadIdx.x, 0, at);
      score = product * layer.scale;
    }
    // The reductions' barriers also separate writing the weights from reading them, both ways.
    const float top = fmaxf(highest, block_reduce(score, Max(), -INFINITY));
    const float decay = exp2f(highest - top), weight = exp2f(score - top);
    highest = top;
    weights[threadIdx.x] = weight;
    total = total * decay + block_reduce(weight, Sum(), 0.0f);
    for (u32 at = threadIdx.x; at < dim; at += blockDim.x) {
      float sum = output[at] * decay;
      for (u32 i = 0; i < num_keys; i++) sum += weights[i] * element(start + i, 1, at);
      output[at] = sum;
    }
  }
  for (u32 at = threadIdx.x; at < dim; at += blockDim.x) {
    static_cast<T*>(layer.output)[offset + at] = T(context_len ? output[at] * layer.inverse_total(blockIdx.y, highest, total) : 0);
  }
}

#define SCALAR_ATTENTION(T) \
  extern "C" __global__ void scalar_attention_##T(Layer layer) { attend<T>(layer); }
FOR_EACH_FORMAT(SCALAR_ATTENTION)
