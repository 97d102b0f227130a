// A mixture of experts: choosing them, their products with matrices of floats, adapters' updates, and their sum.
#include "experts.cuh"
#include "gemv.cuh"

// As in spec/experts.rs. A lane holds each choice of a row, so there are WARP of those at most.
constexpr u32 MAX_EXPERTS = 1024;

// Higher for a better expert, different for each, and never 0. NaN has its place too, so a choice is always an expert.
INLINE u64 merit(float logit, u32 expert) {
  const u32 bits = __float_as_uint(logit);
  return u64(bits >> 31 ? ~bits : bits | 0x80000000) << 32 | ~expert;
}

// A warp chooses for one row, and counts each choice.
INLINE void choose(const Choices& choices, const float* logits, u32 row, u32* counts) {
  const u32 lane = threadIdx.x % WARP;
  u32 own = 0;
  u64 last = 0;
  for (u32 choice = 0; choice < choices.num_chosen; choice++) {
    u64 best = 0;
    for (u32 expert = lane; expert < choices.num_experts; expert += WARP) {
      const u64 candidate = merit(logits[expert], expert);
      if (choice == 0 || candidate < last) best = max(best, candidate);
    }
    last = warp_reduce(best, Max());
    if (lane == choice) own = ~u32(last);
  }

  const float highest = __shfl_sync(ALL_LANES, logits[own], 0);
  const float share = lane < choices.num_chosen ? expf(logits[own] - highest) : 0;
  float total = choices.is_normalised ? share : 0;
  if (!choices.is_normalised) {
    for (u32 expert = lane; expert < choices.num_experts; expert += WARP) total += expf(logits[expert] - highest);
  }
  total = warp_reduce(total, Sum());
  if (lane >= choices.num_chosen) return;
  const u32 pair = row * choices.num_chosen + lane;
  choices.experts[pair] = own, choices.weights[pair] = share / total * (choices.scales ? choices.scales[own] : 1);
  atomicAdd(&counts[own], 1);
}

// The sum over the lanes before this one.
INLINE u32 sum_before(u32 value) {
  u32 sum = value;
#pragma unroll
  for (u32 distance = 1; distance < WARP; distance *= 2) {
    const u32 earlier = __shfl_up_sync(ALL_LANES, sum, distance);
    if (threadIdx.x % WARP >= distance) sum += earlier;
  }
  return sum - value;
}

// One warp writes the tiles, and turns each expert's count into its first place in the order.
INLINE void cut_into_tiles(const Choices& choices, u32* counts) {
  u32 pairs_so_far = 0, tiles_so_far = 0;
  for (u32 start = 0; start < choices.num_experts; start += WARP) {
    const u32 expert = start + threadIdx.x, count = expert < choices.num_experts ? counts[expert] : 0;
    const u32 num_tiles = (count + choices.tile_rows - 1) / choices.tile_rows;
    const u32 first = pairs_so_far + sum_before(count), first_tile = tiles_so_far + sum_before(num_tiles);
    for (u32 tile = 0; tile < num_tiles; tile++) {
      const u32 skipped = tile * choices.tile_rows;
      choices.tiles[first_tile + tile] = {expert, first + skipped, min(choices.tile_rows, count - skipped)};
    }
    counts[expert] = first;
    pairs_so_far = __shfl_sync(ALL_LANES, first + count, WARP - 1);
    tiles_so_far = __shfl_sync(ALL_LANES, first_tile + num_tiles, WARP - 1);
  }
}

// One block. An expert's pairs come in any order, on which no result depends.
extern "C" __global__ void __launch_bounds__(WARP * WARP) choose_experts_f32(Choices choices) {
  __shared__ u32 counts[MAX_EXPERTS];
  for (u32 expert = threadIdx.x; expert < choices.num_experts; expert += blockDim.x) counts[expert] = 0;
  for (u32 tile = threadIdx.x; tile < choices.num_tiles; tile += blockDim.x) choices.tiles[tile] = {};
  __syncthreads();
  for (u32 row = threadIdx.x / WARP; row < choices.num_rows; row += blockDim.x / WARP) {
    choose(choices, choices.logits + u64(row) * choices.num_logits, row, counts);
  }
  __syncthreads();
  if (threadIdx.x < WARP) cut_into_tiles(choices, counts);
  __syncthreads();
  for (u32 pair = threadIdx.x; pair < choices.num_rows * choices.num_chosen; pair += blockDim.x) {
    choices.order[atomicAdd(&counts[choices.experts[pair]], 1)] = pair;
  }
}

// A lane's part of the product of two rows.
template <int N, class T>
INLINE float lane_product(const T* weights, const T* x, u32 width) {
  float sum = 0;
  for (u32 at = threadIdx.x % WARP * N; at < width; at += WARP * N) {
    const auto own_weights = load<N>(weights + at), own = load<N>(x + at);
#pragma unroll
    for (u32 i = 0; i < N; i++) sum += own_weights.at[i] * own.at[i];
  }
  return sum;
}

// Grid: (pairs). The outputs hold `W x`, and become `(W x + B A x) * scale` with the factors of the pair's expert.
template <class T>
INLINE void adapt(const PairInputs& inputs, Outputs outputs) {
  __shared__ __align__(16) float reduced[MAX_RANKS];
  const u32 pair = blockIdx.x;
  outputs.updates.matrix += inputs.choices.experts[pair], outputs.updates.reduced = reduced;
  const Factors factors = outputs.updates.factors_of_row(pair / inputs.choices.num_chosen);
  for (u32 rank = threadIdx.x / WARP; rank < factors.num_ranks; rank += blockDim.x / WARP) {
    const T* a = static_cast<const T*>(factors.a) + u64(rank) * inputs.width;
    const float sum = warp_reduce(BY_WIDTH(inputs.width, lane_product, a, inputs.of<T>(pair), inputs.width), Sum());
    if (threadIdx.x % WARP == 0) reduced[rank] = sum;
  }
  __syncthreads();
  for (u32 output = threadIdx.x; output < factors.num_outputs; output += blockDim.x) {
    float sum[1] = {float(static_cast<const T*>(outputs.to)[u64(pair) * outputs.stride + output])};
    outputs.complete<T>(sum, factors, 0, 1, output);
    outputs.write<T>(pair, output, sum[0]);
  }
}

// Grid: (rows, any). `shared` is null without a shared expert.
template <int N, class T>
INLINE void combine(const Choices& choices, const T* results, const T* shared, T* sums, u32 width) {
  for (u32 at = (blockIdx.y * blockDim.x + threadIdx.x) * N; at < width; at += gridDim.y * blockDim.x * N) {
    Vector<float, N> sum = {};
    if (shared) {
      const float weight = sigmoid(choices.logits[u64(blockIdx.x) * choices.num_logits + choices.num_experts]);
      sum = load<N>(shared + u64(blockIdx.x) * width + at);
#pragma unroll
      for (u32 i = 0; i < N; i++) sum.at[i] *= weight;
    }
    for (u32 pair = blockIdx.x * choices.num_chosen; pair < (blockIdx.x + 1) * choices.num_chosen; pair++) {
      const auto result = load<N>(results + u64(pair) * width + at);
#pragma unroll
      for (u32 i = 0; i < N; i++) sum.at[i] += choices.weights[pair] * result.at[i];
    }
    store(sums + u64(blockIdx.x) * width + at, sum);
  }
}

#define EXPERTS(T)                                                                                            \
  extern "C" __global__ void expert_floats_plain_##T(const T* weight, PairInputs inputs, Outputs outputs) {   \
    multiply_plainly<T>(inputs, outputs, [&](u32 matrix_row, const T* x) {                                    \
      return BY_WIDTH(inputs.width, lane_product, weight + u64(matrix_row) * inputs.width, x, inputs.width);  \
    });                                                                                                       \
  }                                                                                                           \
  extern "C" __global__ void adapt_experts_##T(PairInputs inputs, Outputs outputs) { adapt<T>(inputs, outputs); } \
  extern "C" __global__ void combine_experts_##T(Choices choices, const T* results, const T* shared, T* sums, u32 width) { \
    BY_WIDTH(width, combine, choices, results, shared, sums, width);                                          \
  }
FOR_EACH_FORMAT(EXPERTS)

// Named as the kernels of gemv.cu are.
#define EXPERT_PRODUCT(T, MATRIX_ROWS, ROWS)                                                                \
  extern "C" __global__ void __launch_bounds__(MAX_PRODUCT_WARPS * WARP, 1)                                 \
      expert_floats_##MATRIX_ROWS##x##ROWS##_##T(const T* weight, PairInputs inputs, Outputs outputs) {     \
    const TileRows rows(inputs, outputs);                                                                   \
    if (rows.count > 0) gemv<T, MATRIX_ROWS / 16, ROWS / 8>(weight, inputs.of<T>(0), inputs.width, rows, outputs); \
  }
#define EXPERT_PRODUCTS(T) EXPERT_PRODUCT(T, 16, 8) EXPERT_PRODUCT(T, 32, 32)
EXPERT_PRODUCTS(bf16)
EXPERT_PRODUCTS(f16)
