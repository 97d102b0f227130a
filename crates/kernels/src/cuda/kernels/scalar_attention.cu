// Paged attention without tensor cores, for f32 and for any head size. A row's result does not depend on its batch.
#include "common.cuh"

// [query | output | one weight for each thread]
extern __shared__ float scratch[];

// Grid: (rows, query heads). Each thread scores one key of a chunk, then sums its own columns of the chunk's values.
template <class T>
INLINE void attend(const Layer& layer, const Row* rows) {
  const Row row = rows[blockIdx.x];
  const u32 dim = layer.dim, kv_head = blockIdx.y / (layer.num_query / layer.num_kv);
  const u32 context_len = row.slot == NONE ? 0 : row.position + 1;
  const u64 offset = (u64(blockIdx.x) * layer.num_query + blockIdx.y) * dim;
  const auto key_of = [&](u32 token) {
    return key_page<T>(layer, layer.tables[row.table + token / PAGE], kv_head, dim) + token % PAGE * dim;
  };
  float *query = scratch, *output = query + dim, *weights = output + dim;
  for (u32 at = threadIdx.x; at < dim; at += blockDim.x) {
    query[at] = float(static_cast<const T*>(layer.queries)[offset + at]);
    output[at] = 0;
  }
  __syncthreads();

  float highest = -FLT_MAX, total = 0;
  for (u32 start = 0; start < context_len; start += blockDim.x) {
    const u32 num_keys = min(blockDim.x, context_len - start);
    float score = -INFINITY;
    if (threadIdx.x < num_keys) {
      const T* key = key_of(start + threadIdx.x);
      float product = 0;
      for (u32 at = 0; at < dim; at++) product += query[at] * float(key[at]);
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
      for (u32 i = 0; i < num_keys; i++) sum += weights[i] * float(key_of(start + i)[PAGE * dim + at]);
      output[at] = sum;
    }
  }
  for (u32 at = threadIdx.x; at < dim; at += blockDim.x) {
    static_cast<T*>(layer.output)[offset + at] = T(context_len ? output[at] / total : 0);
  }
}

#define SCALAR_ATTENTION(T) \
  extern "C" __global__ void scalar_attention_##T(Layer layer, const Row* rows) { attend<T>(layer, rows); }
FOR_EACH_FORMAT(SCALAR_ATTENTION)
