// The products of a mixture of experts, in which each pair of a row and an expert takes that expert's matrix. A weight
// holds the matrices of all experts, one below the other.
#pragma once

#include "blocks.cuh"

// These three mirror experts.rs, which describes them.
struct ExpertTile {
  u32 expert, first, count;
};
struct Choices {
  u32* experts;
  float* weights;
  u32* order;
  ExpertTile* tiles;
  const float *logits, *scales;
  u32 num_logits, num_rows, num_experts, num_chosen, is_normalised, tile_rows, num_tiles;
};
struct PairInputs {
  Choices choices;
  const void* rows;
  u32 width, pairs_per_row, num_outputs;

  template <class T>
  INLINE const T* of(u32 pair) const { return static_cast<const T*>(rows) + u64(pair / pairs_per_row) * width; }

  INLINE void choose_bias(Outputs& outputs, u32 expert) const {
    if (outputs.bias) outputs.bias += expert * num_outputs;
  }
};

// As `NextRows`, for a block that takes one tile of pairs. It gives the outputs the bias of its expert.
struct TileRows {
  const u32* pairs;
  u32 count, pairs_per_row, first_matrix_row;

  INLINE TileRows(const PairInputs& inputs, Outputs& outputs) {
    const ExpertTile tile = inputs.choices.tiles[blockIdx.x];
    pairs = inputs.choices.order + tile.first, count = tile.count, pairs_per_row = inputs.pairs_per_row;
    first_matrix_row = tile.expert * outputs.num_outputs * (outputs.gate ? 2 : 1);
    inputs.choose_bias(outputs, tile.expert);
  }
  INLINE u32 input(u32 index) const { return pairs[index] / pairs_per_row; }
  INLINE u32 output(u32 index) const { return pairs[index]; }
};

// For f32, and for widths that no vector divides. `share(matrix row, input)` gives a lane's part of their product.
//
// Grid: (pairs, blocks of outputs), with a warp for each output.
template <class T, class Share>
INLINE void multiply_plainly(const PairInputs& inputs, Outputs outputs, Share share) {
  const u32 pair = blockIdx.x, output = (blockIdx.y * blockDim.x + threadIdx.x) / WARP;
  if (output >= outputs.num_outputs) return;
  const u32 matrix_row = inputs.choices.experts[pair] * outputs.num_outputs + output;
  const float sum = warp_reduce(share(matrix_row, inputs.of<T>(pair)), Sum());
  inputs.choose_bias(outputs, inputs.choices.experts[pair]);
  if (threadIdx.x % WARP == 0) outputs.write<T>(pair, output, sum + (outputs.bias ? outputs.bias[outputs.first_output + output] : 0));
}

template <class Weights>
INLINE void multiply_blocks_plainly(const Blocks& matrix, const PairInputs& inputs, const Outputs& outputs) {
  multiply_plainly<f32>(inputs, outputs, [&](u32 matrix_row, const f32* x) {
    float sum = 0;
    for (u32 index = threadIdx.x % WARP; index < matrix.num_blocks; index += WARP) {
      Weights block;
      block.load(matrix, matrix.rows + u64(matrix_row) * matrix.row_bytes, index);
#pragma unroll
      for (u32 quarter = 0; quarter < 4; quarter++) {
        const auto weights = block.floats(matrix, quarter), own = load<8>(x + index * BLOCK + 8 * quarter);
#pragma unroll
        for (u32 i = 0; i < 8; i++) sum += weights.at[i] * own.at[i];
      }
    }
    return sum;
  });
}

// Named as the kernels of blocks.cuh are, and like them in a file for each family.
#define EXPERT_BLOCK_PRODUCT(T, FAMILY, MATRIX_ROWS, ROWS)                                                      \
  extern "C" __global__ void __launch_bounds__(MAX_PRODUCT_WARPS * WARP, 1)                                   \
      expert_blocks_##FAMILY##_##MATRIX_ROWS##x##ROWS##_##T(Blocks matrix, PairInputs inputs, Outputs outputs) { \
    const TileRows rows(inputs, outputs);                                                                     \
    if (rows.count > 0) multiply<T, Weights, MATRIX_ROWS / 16, ROWS / 8>(matrix, inputs.of<T>(0), rows, outputs); \
  }
#define EXPERT_BLOCK_PRODUCTS(T, FAMILY) EXPERT_BLOCK_PRODUCT(T, FAMILY, 16, 8) EXPERT_BLOCK_PRODUCT(T, FAMILY, 32, 32)
#define EXPERT_BLOCK_KERNELS(FAMILY)                                                                               \
  EXPERT_BLOCK_PRODUCTS(bf16, FAMILY)                                                                              \
  EXPERT_BLOCK_PRODUCTS(f16, FAMILY)                                                                               \
  extern "C" __global__ void expert_blocks_##FAMILY##_plain_f32(Blocks matrix, PairInputs inputs, Outputs outputs) { \
    multiply_blocks_plainly<Weights>(matrix, inputs, outputs);                                                      \
  }
