// Kernels that treat each row by itself. They move 8 elements at a time where the width allows it.
#include "common.cuh"

template <int N, class T>
INLINE void add_rms_norm(float* hidden, const T* delta, const float* weight, T* output, u32 width, float eps) {
  const u64 row = u64(blockIdx.x) * width;
  float squares = 0;
  for (u32 column = threadIdx.x * N; column < width; column += blockDim.x * N) {
    auto x = load<N>(hidden + row + column);
    if (delta) {
      const auto change = load<N>(delta + row + column);
#pragma unroll
      for (int i = 0; i < N; i++) x.at[i] += change.at[i];
      store(hidden + row + column, x);
    }
#pragma unroll
    for (int i = 0; i < N; i++) squares += x.at[i] * x.at[i];
  }
  const float scale = rsqrtf(block_reduce(squares, Sum(), 0.0f) / width + eps);
  // A thread reads back only what it wrote itself.
  for (u32 column = threadIdx.x * N; column < width; column += blockDim.x * N) {
    auto x = load<N>(hidden + row + column);
    const auto gain = load<N>(weight + column);
#pragma unroll
    for (int i = 0; i < N; i++) x.at[i] = x.at[i] * scale * gain.at[i];
    store(output + row + column, x);
  }
}

template <int N, class T>
INLINE void swiglu(const T* gate_up, T* output, u32 width) {
  const u64 row = u64(blockIdx.x) * width;
  for (u32 column = (blockIdx.y * blockDim.x + threadIdx.x) * N; column < width; column += gridDim.y * blockDim.x * N) {
    auto gate = load<N>(gate_up + 2 * row + column);
    const auto up = load<N>(gate_up + 2 * row + width + column);
#pragma unroll
    for (int i = 0; i < N; i++) gate.at[i] = __fdividef(gate.at[i], 1 + __expf(-gate.at[i])) * up.at[i];
    store(output + row + column, gate);
  }
}

// Copies the first `width` columns of the rows that `indices` names, or of every row if it is null.
template <int N, class From, class To>
INLINE void gather(const From* source, u32 stride, const u32* indices, To* output, u32 width) {
  source += u64(indices ? indices[blockIdx.x] : blockIdx.x) * stride;
  output += u64(blockIdx.x) * width;
  for (u32 column = (blockIdx.y * blockDim.x + threadIdx.x) * N; column < width; column += gridDim.y * blockDim.x * N) {
    store(output + column, load<N>(source + column));
  }
}

#define BY_WIDTH(widths, kernel, ...) ((widths) % 8 == 0 ? kernel<8>(__VA_ARGS__) : kernel<1>(__VA_ARGS__))

#define POINTWISE(T)                                                                                          \
  extern "C" __global__ void __launch_bounds__(512)                                                           \
      add_rms_norm_##T(float* hidden, const T* delta, const float* weight, T* output, u32 width, float eps) { \
    BY_WIDTH(width, add_rms_norm, hidden, delta, weight, output, width, eps);                                 \
  }                                                                                                           \
  extern "C" __global__ void swiglu_##T(const T* gate_up, T* output, u32 width) {                             \
    BY_WIDTH(width, swiglu, gate_up, output, width);                                                          \
  }                                                                                                           \
  extern "C" __global__ void gather_##T(const T* source, u32 stride, const u32* indices, T* output,           \
                                        u32 width) {                                                          \
    BY_WIDTH(width | stride, gather, source, stride, indices, output, width);                                 \
  }                                                                                                           \
  extern "C" __global__ void gather_to_f32_##T(const T* source, u32 stride, const u32* indices,               \
                                               float* output, u32 width) {                                    \
    BY_WIDTH(width | stride, gather, source, stride, indices, output, width);                                 \
  }
FOR_EACH_FORMAT(POINTWISE)
