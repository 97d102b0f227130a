// The gated delta rule, as spec/delta.rs describes it. A block takes one value head of one sequence through its tokens,
// and each thread holds a column of the state in registers. The journal has only inputs, so the tokens since the
// settled position are computed again. That costs less than writing the state back would.
#include "common.cuh"

// As in spec/delta.rs.
constexpr u32 MAX_DIM = 128, DIM_STEP = 16, TAIL_LEN = 3, MAX_UNSETTLED = 2 * PAGE;
constexpr float LENGTH_EPS = 1e-6f;

// Mirrors plan/states.rs.
struct StateSpan {
  u32 first_row, start, end, slot, num_settled, settles;
};

// Mirrors delta.rs.
struct DeltaLayer {
  const StateSpan* spans;
  const void* input;  // [rows, gate | channels | strengths | steps]
  void* output;
  // This layer's part of slot 0. The first is f32 [value heads, key size, value size] and then [TAIL_LEN, channels].
  u8* settled;
  u8* journal;  // [MAX_UNSETTLED, channels | strengths | steps], each token at its position's remainder
  u64 settled_stride, journal_stride;
  const float *convolution, *decay, *norm;
  float eps;
  u32 num_key, num_value, key_dim, value_dim, is_tiled;

  INLINE u32 output_width() const { return num_value * value_dim; }
  INLINE u32 num_channels() const { return 2 * num_key * key_dim + output_width(); }
  INLINE u32 journal_width() const { return num_channels() + 2 * num_value; }
};

// Where one sequence's tokens lie.
template <class T>
struct Tokens {
  StateSpan span;
  const T* rows;
  float* states;
  T *tail, *journal;
  u32 output_width, num_channels, journal_width;

  INLINE Tokens(const DeltaLayer& layer, const StateSpan& span)
      : span(span), output_width(layer.output_width()), num_channels(layer.num_channels()), journal_width(layer.journal_width()) {
    rows = static_cast<const T*>(layer.input);
    states = reinterpret_cast<float*>(layer.settled + span.slot * layer.settled_stride);
    tail = reinterpret_cast<T*>(states + layer.key_dim * output_width);
    journal = reinterpret_cast<T*>(layer.journal + span.slot * layer.journal_stride);
  }

  INLINE u32 row(u32 position) const { return span.first_row + position - span.start; }
  INLINE const T* gates(u32 position) const { return rows + u64(row(position)) * (output_width + journal_width); }

  // A token's channels, and from the settled position on its strengths and steps. Null outside the sequence.
  INLINE const T* at(int position) const {
    if (position < 0 || position >= int(span.end)) return nullptr;
    if (position >= int(span.start)) return gates(position) + output_width;
    if (position >= int(span.num_settled)) return journal + position % MAX_UNSETTLED * journal_width;
    return tail + (position + TAIL_LEN - span.num_settled) * num_channels;
  }
};

// A block of tokens, ready for the rule. A value is replaced by the token's output.
struct Staged {
  float queries[PAGE][MAX_DIM], keys[PAGE][MAX_DIM], values[PAGE][MAX_DIM];
  float query_scales[PAGE], key_scales[PAGE], strengths[PAGE], decays[PAGE];
};

// This thread's channel of a head, through the convolution and SiLU.
template <class T>
INLINE void convolve(const DeltaLayer& layer, const Tokens<T>& tokens, u32 first, u32 first_channel, u32 dim, float (*to)[MAX_DIM]) {
  if (threadIdx.x >= dim) return;
  const u32 channel = first_channel + threadIdx.x;
  float x[TAIL_LEN + PAGE], weights[TAIL_LEN + 1];
#pragma unroll
  for (u32 i = 0; i < TAIL_LEN + PAGE; i++) {
    const T* channels = tokens.at(int(first + i) - int(TAIL_LEN));
    x[i] = channels ? float(channels[channel]) : 0;
  }
#pragma unroll
  for (u32 tap = 0; tap <= TAIL_LEN; tap++) weights[tap] = layer.convolution[tap * tokens.num_channels + channel];
#pragma unroll
  for (u32 token = 0; token < PAGE; token++) {
    float sum = 0;
#pragma unroll
    for (u32 tap = 0; tap <= TAIL_LEN; tap++) sum += weights[tap] * x[token + tap];
    to[token][threadIdx.x] = sum * sigmoid(sum);
  }
}

// By one warp.
INLINE float sum_of_squares(const float* x, u32 dim) {
  float sum = 0;
  for (u32 at = threadIdx.x % WARP; at < dim; at += WARP) sum += x[at] * x[at];
  return warp_reduce(sum, Sum());
}

template <class T>
INLINE void stage(const DeltaLayer& layer, const Tokens<T>& tokens, u32 first, u32 len, Staged& staged) {
  const u32 head = blockIdx.y, key_dim = layer.key_dim;
  const u32 key_head = layer.is_tiled ? head % layer.num_key : head / (layer.num_value / layer.num_key);
  convolve(layer, tokens, first, key_head * key_dim, key_dim, staged.queries);
  convolve(layer, tokens, first, (layer.num_key + key_head) * key_dim, key_dim, staged.keys);
  convolve(layer, tokens, first, 2 * layer.num_key * key_dim + head * layer.value_dim, layer.value_dim, staged.values);
  if (threadIdx.x < len) {
    const T* scalars = tokens.at(first + threadIdx.x) + tokens.num_channels;
    const float step = float(scalars[layer.num_value + head]) + layer.decay[layer.num_value + head];
    staged.strengths[threadIdx.x] = sigmoid(float(scalars[head]));
    staged.decays[threadIdx.x] = expf(layer.decay[head] * (fmaxf(step, 0) + log1pf(expf(-fabsf(step)))));
  }
  __syncthreads();
  for (u32 token = threadIdx.x / WARP; token < len; token += blockDim.x / WARP) {
    const float of_query = sum_of_squares(staged.queries[token], key_dim), of_key = sum_of_squares(staged.keys[token], key_dim);
    if (threadIdx.x % WARP != 0) continue;
    staged.query_scales[token] = rsqrtf((of_query + LENGTH_EPS) * key_dim), staged.key_scales[token] = rsqrtf(of_key + LENGTH_EPS);
  }
  __syncthreads();
}

// Calls `step` with each index below `dim`, which is a constant once the loops are unrolled.
template <class Step>
INLINE void for_each_index(u32 dim, Step step) {
#pragma unroll
  for (u32 first = 0; first < MAX_DIM; first += DIM_STEP) {
    if (first >= dim) break;
#pragma unroll
    for (u32 i = first; i < first + DIM_STEP; i++) step(i);
  }
}

// In several sums, so that each addition need not wait for the last.
INLINE float recall(const float (&column)[MAX_DIM], const float* probe, u32 dim) {
  float sums[4] = {};
  for_each_index(dim, [&](u32 i) { sums[i % 4] += probe[i] * column[i]; });
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

// A warp takes a token.
template <class T>
INLINE void write_outputs(const DeltaLayer& layer, const Tokens<T>& tokens, u32 first, u32 len, const Staged& staged) {
  const u32 dim = layer.value_dim, first_column = blockIdx.y * dim;
  for (u32 position = max(first, tokens.span.start) + threadIdx.x / WARP; position < first + len; position += blockDim.x / WARP) {
    const float* x = staged.values[position - first];
    const float scale = rsqrtf(sum_of_squares(x, dim) / dim + layer.eps);
    T* output = static_cast<T*>(layer.output) + u64(tokens.row(position)) * tokens.output_width + first_column;
    for (u32 at = threadIdx.x % WARP; at < dim; at += WARP) {
      const float gate = float(tokens.gates(position)[first_column + at]);
      output[at] = T(layer.norm ? apply_gate(SILU, gate, x[at] * scale * layer.norm[at]) : x[at]);
    }
  }
}

// Grid: (sequences, value heads), with a thread for each element of the wider of a key and a value.
template <class T>
INLINE void advance(const DeltaLayer& layer) {
  __shared__ __align__(16) Staged staged;
  const StateSpan span = layer.spans[blockIdx.x];
  const u32 key_dim = layer.key_dim, value_dim = layer.value_dim;
  const bool has_column = threadIdx.x < value_dim;
  if (span.slot == NONE) {
    if (span.end == 0 || !has_column) return;
    static_cast<T*>(layer.output)[u64(span.first_row) * layer.output_width() + blockIdx.y * value_dim + threadIdx.x] = T(0.0f);
    return;
  }
  const Tokens<T> tokens(layer, span);
  float* stored = tokens.states + blockIdx.y * key_dim * value_dim + threadIdx.x;
  float column[MAX_DIM] = {};
  if (has_column && span.num_settled > 0) for_each_index(key_dim, [&](u32 i) { column[i] = stored[i * value_dim]; });

  for (u32 first = span.num_settled; first < span.end; first += PAGE) {
    const u32 len = min(PAGE, span.end - first);
    stage(layer, tokens, first, len, staged);
#pragma unroll 1
    for (u32 token = 0; has_column && token < len; token++) {
      const float *key = staged.keys[token], key_scale = staged.key_scales[token], decay = staged.decays[token];
      float& value = staged.values[token][threadIdx.x];
      const float delta = staged.strengths[token] * (value - decay * key_scale * recall(column, key, key_dim)) * key_scale;
      for_each_index(key_dim, [&](u32 i) { column[i] = column[i] * decay + key[i] * delta; });
      if (first + token >= span.start) value = recall(column, staged.queries[token], key_dim) * staged.query_scales[token];
    }
    if (has_column && first + PAGE == span.settles) for_each_index(key_dim, [&](u32 i) { stored[i * value_dim] = column[i]; });
    __syncthreads();
    write_outputs(layer, tokens, first, len, staged);
    __syncthreads();
  }
}

// Grid: (sequences, any that covers a journal's width). A launch of its own, because value heads share their keys.
template <class T>
INLINE void remember(const DeltaLayer& layer) {
  const StateSpan span = layer.spans[blockIdx.x];
  const u32 column = blockIdx.y * blockDim.x + threadIdx.x;
  if (span.slot == NONE || column >= layer.journal_width()) return;
  const Tokens<T> tokens(layer, span);
  // The tail comes first, since it may lie in rows of the journal that are about to be overwritten.
  for (u32 row = 0; span.settles > span.num_settled && column < tokens.num_channels && row < TAIL_LEN; row++) {
    tokens.tail[row * tokens.num_channels + column] = tokens.at(span.settles - TAIL_LEN + row)[column];
  }
  for (u32 position = max(span.start, span.settles); position < span.end; position++) {
    tokens.journal[position % MAX_UNSETTLED * tokens.journal_width + column] = tokens.at(position)[column];
  }
}

#define DELTA(T)                                                                                                 \
  extern "C" __global__ void __launch_bounds__(MAX_DIM) advance_states_##T(DeltaLayer layer) { advance<T>(layer); } \
  extern "C" __global__ void remember_inputs_##T(DeltaLayer layer) { remember<T>(layer); }
FOR_EACH_FORMAT(DELTA)
