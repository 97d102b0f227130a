// What only encoders need: LayerNorm, and activations without a gate.
#include "common.cuh"

// Grid: (rows).
template <class T>
INLINE void layer_norm(const float* x, const float* weight, const float* bias, T* output, u32 width, float eps) {
  x += u64(blockIdx.x) * width;
  output += u64(blockIdx.x) * width;
  float sum = 0, squares = 0;
  for (u32 column = threadIdx.x; column < width; column += blockDim.x) sum += x[column];
  const float mean = block_reduce(sum, Sum(), 0.0f) / width;
  for (u32 column = threadIdx.x; column < width; column += blockDim.x) squares += (x[column] - mean) * (x[column] - mean);
  const float scale = rsqrtf(block_reduce(squares, Sum(), 0.0f) / width + eps);
  for (u32 column = threadIdx.x; column < width; column += blockDim.x) {
    output[column] = T((x[column] - mean) * scale * weight[column] + bias[column]);
  }
}

// Mirrors encoding.rs.
enum Unary : u32 { EXACT_GELU, TANH_GELU, CLAMP };

// Grid: (rows, any).
template <int N, class T>
INLINE void map(const T* input, T* output, u32 width, Unary kind, float least, float most) {
  const u64 row = u64(blockIdx.x) * width;
  for (u32 column = (blockIdx.y * blockDim.x + threadIdx.x) * N; column < width; column += gridDim.y * blockDim.x * N) {
    auto values = load<N>(input + row + column);
#pragma unroll
    for (int i = 0; i < N; i++) {
      float& x = values.at[i];
      if (kind == CLAMP) x = x < least ? least : x > most ? most : x;
      else x = kind == TANH_GELU ? apply_gate(GELU, x, 1) : 0.5f * x * (1 + erff(x * float(M_SQRT1_2)));
    }
    store(output + row + column, values);
  }
}

#define ENCODING(T)                                                                                            \
  extern "C" __global__ void layer_norm_##T(const float* x, const float* weight, const float* bias, T* output, \
                                            u32 width, float eps) {                                            \
    layer_norm(x, weight, bias, output, width, eps);                                                           \
  }                                                                                                            \
  extern "C" __global__ void map_##T(const T* x, T* output, u32 width, Unary kind, float least, float most) {  \
    BY_WIDTH(width, map, x, output, width, kind, least, most);                                                 \
  }
FOR_EACH_FORMAT(ENCODING)
