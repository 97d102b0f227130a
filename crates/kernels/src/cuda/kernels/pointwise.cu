// Kernels that treat each row by itself. They move 8 elements at a time where the width allows it.
#include "common.cuh"

// Grid: (rows, parts of a row that are normalised apart). Without a `delta`, `hidden` is only read, and may be `output`.
template <int N, class Hidden, class T>
INLINE void add_rms_norm(Hidden* hidden, const T* delta, float factor, const float* weight, T* output, u32 width, u32 stride,
                         float eps) {
  const u64 row = u64(blockIdx.x) * stride + blockIdx.y * width;
  float squares = 0;
  for (u32 column = threadIdx.x * N; column < width; column += blockDim.x * N) {
    auto x = load<N>(hidden + row + column);
    if (delta) {
      const auto change = load<N>(delta + row + column);
#pragma unroll
      for (int i = 0; i < N; i++) x.at[i] = (x.at[i] + change.at[i]) * factor;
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

// Grid: (rows, any that covers `width`). The gates of each run of `run_len` columns lie `stride` after the last run's.
// Without an activation they pass a sigmoid.
template <class T>
INLINE void apply_gates(const T* x, const T* gates, T* output, u32 width, u32 source_width, u32 run_len, u32 stride,
                        Gate kind, bool is_reversed) {
  const u32 column = blockIdx.y * blockDim.x + threadIdx.x;
  if (column >= width) return;
  const float gate = float(gates[u64(blockIdx.x) * source_width + column / run_len * stride + column % run_len]);
  const u64 at = u64(blockIdx.x) * width + column;
  const float own = float(x[at]);
  output[at] = T(kind == NO_GATE ? own * sigmoid(gate) : is_reversed ? apply_gate(kind, own, gate) : apply_gate(kind, gate, own));
}

// Grid: (rows, any).
extern "C" __global__ void soft_cap_f32(float* logits, u32 width, float cap) {
  logits += u64(blockIdx.x) * width;
  for (u32 column = blockIdx.y * blockDim.x + threadIdx.x; column < width; column += gridDim.y * blockDim.x) {
    if (logits[column] != -INFINITY) logits[column] = cap * tanhf(logits[column] / cap);
  }
}

// Mirrors pointwise.rs.
struct RowCopy {
  const void* source;
  const u32* indices;  // The source's rows, or null to take them in order. One past `last_row` takes that.
  void* output;        // It may be the source.
  const float *gains, *offsets;  // One for each column, or null.
  float factor;
  u32 last_row, source_stride, output_stride, width;
  u32 terms_stride;  // From one row's gains and offsets to the next's. With 0 all rows share them.
  u32 alignment;     // A number of elements that divides the strides, the width and every address.
};

template <int N, class From, class To>
INLINE void copy_rows(const RowCopy& copy, const From* source, To* output) {
  source += u64(copy.indices ? min(copy.indices[blockIdx.x], copy.last_row) : blockIdx.x) * copy.source_stride;
  output += u64(blockIdx.x) * copy.output_stride;
  const u64 terms = u64(blockIdx.x) * copy.terms_stride;
  for (u32 column = (blockIdx.y * blockDim.x + threadIdx.x) * N; column < copy.width; column += gridDim.y * blockDim.x * N) {
    auto x = load<N>(source + column);
#pragma unroll
    for (int i = 0; i < N; i++) x.at[i] *= copy.factor;
    if (copy.gains) {
      const auto gains = load<N>(copy.gains + terms + column);
#pragma unroll
      for (int i = 0; i < N; i++) x.at[i] *= gains.at[i];
    }
    if (copy.offsets) {
      const auto offsets = load<N>(copy.offsets + terms + column);
#pragma unroll
      for (int i = 0; i < N; i++) x.at[i] += offsets.at[i];
    }
    store(output + column, x);
  }
}

// Grid: (rows, any that covers `count`). Sets `count` columns of each row: those that `columns` names to `values`, or
// without them the first ones to -inf.
extern "C" __global__ void set_columns_f32(float* rows, u32 stride, const u32* columns, const float* values, u32 count) {
  const u32 at = blockIdx.y * blockDim.x + threadIdx.x;
  if (at >= count) return;
  float* row = rows + u64(blockIdx.x) * stride;
  if (columns) row[columns[at]] = values[u64(blockIdx.x) * count + at];
  else row[at] = -INFINITY;
}

#define NORM(name, Hidden, T)                                                                                  \
  extern "C" __global__ void __launch_bounds__(512)                                                            \
      name##_##T(Hidden* x, const T* delta, float factor, const float* weight, T* output, u32 width, u32 stride, float eps) { \
    BY_WIDTH(width | stride, add_rms_norm, x, delta, factor, weight, output, width, stride, eps);              \
  }
#define COPY(name, T, From, To)                                                       \
  extern "C" __global__ void name##_##T(RowCopy copy) {                               \
    BY_WIDTH(copy.alignment, copy_rows, copy, (const From*)copy.source, (To*)copy.output); \
  }
#define POINTWISE(T)                                                                        \
  NORM(add_rms_norm, float, T) NORM(rms_norm, T, T)                                         \
  COPY(copy_rows, T, T, T) COPY(copy_rows_to_f32, T, T, float) COPY(copy_rows_from_f32, T, float, T) \
  extern "C" __global__ void gated_##T(const T* gate_up, T* output, u32 width, Gate kind) { \
    BY_WIDTH(width, gated, gate_up, output, width, kind);                                   \
  }                                                                                         \
  extern "C" __global__ void apply_gates_##T(const T* x, const T* gates, T* output, u32 width, u32 source_width, \
                                             u32 run_len, u32 stride, Gate kind, u32 is_reversed) { \
    apply_gates(x, gates, output, width, source_width, run_len, stride, kind, is_reversed); \
  }
FOR_EACH_FORMAT(POINTWISE)
