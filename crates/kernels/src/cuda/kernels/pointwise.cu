// Kernels that treat each row by itself. They move 8 elements at a time where the width allows it.
#include "common.cuh"

// Without a `delta`, `hidden` is only read.
template <int N, class Hidden, class T>
INLINE void add_rms_norm(Hidden* hidden, const T* delta, const float* weight, T* output, u32 width, float eps) {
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
INLINE void gated(const T* gate_up, T* output, u32 width, Gate kind) {
  const u64 row = u64(blockIdx.x) * width;
  for (u32 column = (blockIdx.y * blockDim.x + threadIdx.x) * N; column < width; column += gridDim.y * blockDim.x * N) {
    auto gate = load<N>(gate_up + 2 * row + column);
    const auto up = load<N>(gate_up + 2 * row + width + column);
#pragma unroll
    for (int i = 0; i < N; i++) gate.at[i] = apply_gate(kind, gate.at[i], up.at[i]);
    store(output + row + column, gate);
  }
}

// Mirrors pointwise.rs.
struct RowCopy {
  const void* source;
  const u32* indices;  // The source's rows, or null to take them in order.
  void* output;        // It may be the source.
  const float *scale, *bias;  // One for each column, or null.
  u32 source_stride, output_stride, width;
  u32 alignment;  // A number of elements that divides the strides, the width and every address.
};

template <int N, class From, class To>
INLINE void copy_rows(const RowCopy& copy, const From* source, To* output) {
  source += u64(copy.indices ? copy.indices[blockIdx.x] : blockIdx.x) * copy.source_stride;
  output += u64(blockIdx.x) * copy.output_stride;
  for (u32 column = (blockIdx.y * blockDim.x + threadIdx.x) * N; column < copy.width; column += gridDim.y * blockDim.x * N) {
    auto x = load<N>(source + column);
    if (copy.scale) {
      const auto scale = load<N>(copy.scale + column);
#pragma unroll
      for (int i = 0; i < N; i++) x.at[i] *= scale.at[i];
    }
    if (copy.bias) {
      const auto bias = load<N>(copy.bias + column);
#pragma unroll
      for (int i = 0; i < N; i++) x.at[i] += bias.at[i];
    }
    store(output + column, x);
  }
}

#define POINTWISE(T)                                                                                          \
  extern "C" __global__ void __launch_bounds__(512)                                                           \
      add_rms_norm_##T(float* hidden, const T* delta, const float* weight, T* output, u32 width, float eps) { \
    BY_WIDTH(width, add_rms_norm, hidden, delta, weight, output, width, eps);                                 \
  }                                                                                                           \
  extern "C" __global__ void __launch_bounds__(512)                                                           \
      rms_norm_##T(T* x, const T* delta, const float* weight, T* output, u32 width, float eps) {              \
    BY_WIDTH(width, add_rms_norm, x, delta, weight, output, width, eps);                                      \
  }                                                                                                           \
  extern "C" __global__ void gated_##T(const T* gate_up, T* output, u32 width, Gate kind) {                   \
    BY_WIDTH(width, gated, gate_up, output, width, kind);                                                     \
  }                                                                                                           \
  extern "C" __global__ void copy_rows_##T(RowCopy copy) {                                                    \
    BY_WIDTH(copy.alignment, copy_rows, copy, (const T*)copy.source, (T*)copy.output);                        \
  }                                                                                                           \
  extern "C" __global__ void copy_rows_to_f32_##T(RowCopy copy) {                                             \
    BY_WIDTH(copy.alignment, copy_rows, copy, (const T*)copy.source, (float*)copy.output);                    \
  }
FOR_EACH_FORMAT(POINTWISE)
