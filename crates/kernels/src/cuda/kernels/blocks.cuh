// Quantized matrices, in the layout that blocks.rs describes. Each number of bits, with a table or without, has a file
// of its own, so that the driver compiles only those that a model has. It names its `Block` type `Weights`.
//
// The product turns a block into 16-bit floats in registers and multiplies on tensor cores, so it reads each weight
// once and never rounds its inputs to bytes.
#pragma once

#include "product.cuh"

constexpr u32 BLOCK = 32;
// The blocks that share a header in a K-quant.
constexpr u32 STRETCH = 8;

// These two mirror blocks.rs.
enum Scaling : u32 { SCALE, SCALE_AND_SHIFT, FACTORS };
struct Blocks {
  const u8* rows;
  u32 num_blocks, row_bytes, headers, words;
  Scaling scaling;
  float unit;
  u32 table[4];
};

// Two numbers of a 16-bit format at a time.
template <class T>
INLINE u32 multiply_add_pair(u32 a, u32 b, u32 c) {
  u32 result;
  if constexpr (std::is_same_v<T, bf16>) asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  else asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
  return result;
}

constexpr u32 BOTH = 0x10001;

INLINE float low_half(u32 bits) { return __half2float(__ushort_as_half((unsigned short)bits)); }

template <u32 WORDS>
INLINE void load_words(u32 (&words)[WORDS], const u8* from) {
  if constexpr (WORDS == 1) {
    words[0] = __ldg(reinterpret_cast<const u32*>(from));
  } else if constexpr (WORDS == 2) {
    const uint2 pair = __ldg(reinterpret_cast<const uint2*>(from));
    words[0] = pair.x, words[1] = pair.y;
  } else {
#pragma unroll
    for (u32 i = 0; i < WORDS; i += 4) {
      const uint4 four = load_once(from + 4 * i);
      words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
    }
  }
}

// 32 weights. One that was never loaded holds zeros.
template <u32 BITS, bool HAS_TABLE = false>
struct Block {
  static constexpr u32 LOW = BITS == 8 ? 8 : BITS >= 4 ? 4 : 2, HIGH = BITS - LOW;
  // Whether each half of the block has a scale of its own.
  static constexpr bool HAS_HALVES = BITS == 2 || BITS == 3 || BITS == 6;
  static constexpr u32 CENTRE = HAS_TABLE ? 128 : 1 << (BITS - 1);

  u32 low[LOW] = {}, high[HIGH ? HIGH : 1] = {}, header = 0, word = 0;

  static INLINE Scaling scaling(const Blocks& matrix) { return HAS_HALVES ? FACTORS : BITS == 8 ? SCALE : matrix.scaling; }

  INLINE void load(const Blocks& matrix, const u8* row, u32 index) {
    load_words(low, row + index * LOW * 4);
    if constexpr (HIGH > 0) load_words(high, row + (matrix.num_blocks * LOW + index * HIGH) * 4);
    const Scaling kind = scaling(matrix);
    if (kind != SCALE) header = __ldg(reinterpret_cast<const u32*>(row + matrix.headers) + (kind == FACTORS ? index / STRETCH : index));
    if (kind != SCALE_AND_SHIFT) word = __ldg(reinterpret_cast<const unsigned short*>(row + matrix.words) + index);
  }

  // A weight of that half is `x * (value - CENTRE) + y`. Counting from the centre keeps both terms as small as the
  // weights, so that rounding them to 16 bits costs no more than rounding a weight does.
  INLINE float2 scale_and_shift(const Blocks& matrix, u32 half) const {
    const Scaling kind = scaling(matrix);
    if (kind == SCALE) return {low_half(word), 0};
    float scale = low_half(header), shift = low_half(header >> 16);
    const u32 byte = word >> 8 * half & 0xff;
    if constexpr (HAS_TABLE) return {matrix.unit * scale * (signed char)byte, 0};
    else if constexpr (BITS == 2) scale *= byte & 15, shift *= byte >> 4;
    else if constexpr (HAS_HALVES) return {scale * (signed char)byte, 0};
    else if (kind == FACTORS) scale *= word & 0xff, shift *= word >> 8;
    return {scale, fmaf(scale, CENTRE, shift)};
  }

  template <u32 WIDTH>
  static INLINE u32 plane(const u32 (&words)[WIDTH], u32 pair) {
    return words[pair / (16 / WIDTH)] >> pair % (16 / WIDTH) * WIDTH & ((1 << WIDTH) - 1) * BOTH;
  }

  // The levels of the four values in the low half of `word`. One permutation reaches only eight bytes.
  static INLINE u32 look_up(const u32 (&table)[4], u32 word) {
    const u32 lower = __byte_perm(table[0], table[1], word & 0x7777), upper = __byte_perm(table[2], table[3], word & 0x7777);
    return __byte_perm(lower, upper, 0x3210 | (word & 0x8888) >> 1);
  }

  // Two neighbouring values, or their levels, one in each half of the result.
  INLINE u32 values(const Blocks& matrix, u32 pair) const {
    if constexpr (HAS_TABLE && BITS == 4) {
      const u32 even = look_up(matrix.table, low[pair / 4]), odd = look_up(matrix.table, low[pair / 4] >> 16);
      return __byte_perm(even, odd, 0x0400 + pair % 4 * 0x0101) & 0xff * BOTH;
    } else if constexpr (HAS_TABLE) {
      const u32 both = plane(low, pair) | plane(high, pair) << LOW;
      return __byte_perm(matrix.table[0], matrix.table[1], (both | both >> 8) & 0x0707) & 0xff * BOTH;
    } else if constexpr (HIGH > 0) return plane(low, pair) | plane(high, pair) << LOW;
    else return plane(low, pair);
  }

  // Converting an integer is slow, so a value is written into a float whose ones it becomes: 1024, or 128 in bf16.
  template <class T>
  INLINE u32 centred(const Blocks& matrix, u32 pair) const {
    const u32 both = values(matrix, pair);
    if constexpr (std::is_same_v<T, f16>) {
      return multiply_add_pair<T>(both | 0x6400 * BOTH, 0x3c00 * BOTH, (0xe400 | CENTRE) * BOTH);
    } else if constexpr (CENTRE < 128) {
      return multiply_add_pair<T>(both | 0x4300 * BOTH, 0x3f80 * BOTH, (0xc300 | CENTRE) * BOTH);
    } else {
      // bf16 has room for seven bits. The eighth chooses between subtracting 256 and 128.
      return multiply_add_pair<T>((both & 0x7f * BOTH) | 0x4300 * BOTH, 0x3f80 * BOTH, (both & 0x80 * BOTH) ^ 0xc380 * BOTH);
    }
  }

  // Eight weights, given their half's scale and shift, each as a pair.
  template <class T>
  INLINE uint4 weights(const Blocks& matrix, u32 quarter, uint2 scaled) const {
    const auto pair = [&](u32 i) { return multiply_add_pair<T>(centred<T>(matrix, 4 * quarter + i), scaled.x, scaled.y); };
    return {pair(0), pair(1), pair(2), pair(3)};
  }

  // Eight weights, exactly.
  INLINE Vector<float, 8> floats(const Blocks& matrix, u32 quarter) const {
    const float2 scaled = scale_and_shift(matrix, HAS_HALVES ? quarter / 2 : 0);
    Vector<float, 8> result;
#pragma unroll
    for (u32 i = 0; i < 8; i++) {
      // As in `centred`, with the float 2^23.
      const u32 value = values(matrix, 4 * quarter + i / 2) >> i % 2 * 16 & 0xffff;
      result.at[i] = fmaf(__uint_as_float(value | 0x4b000000) - (0x1p23f + CENTRE), scaled.x, scaled.y);
    }
    return result;
  }
};

// A lane takes whole blocks, so a warp takes four of a matrix row at a time, and has STEPS of those in flight.
template <class T, class Weights, u32 TILES, u32 GROUPS, class Rows>
INLINE void multiply(const Blocks& matrix, const T* input, const Rows& own_rows, const Outputs& outputs) {
  constexpr u32 STEPS = (Weights::LOW == 8 ? 2 : 4) / TILES;
  Sums<T, TILES, GROUPS> sums;
  const u8* weights[2 * TILES];
  const T* rows[GROUPS];
#pragma unroll
  for (u32 i = 0; i < 2 * TILES; i++) {
    weights[i] = matrix.rows + u64(own_rows.first_matrix_row + sums.matrix_row(outputs, i / 2, i % 2)) * matrix.row_bytes;
  }
#pragma unroll
  for (u32 i = 0; i < GROUPS; i++) rows[i] = input + u64(sums.input_row(own_rows, i)) * matrix.num_blocks * BLOCK;

  for (u32 start = threadIdx.x / WARP * STEPS * 4; start < matrix.num_blocks; start += blockDim.x / WARP * STEPS * 4) {
    Weights blocks[STEPS][2 * TILES];
#pragma unroll
    for (u32 step = 0; step < STEPS; step++) {
      const u32 index = start + step * 4 + threadIdx.x % 4;
      if (index >= matrix.num_blocks) continue;
#pragma unroll
      for (u32 i = 0; i < 2 * TILES; i++) blocks[step][i].load(matrix, weights[i], index);
    }
#pragma unroll
    for (u32 step = 0; step < STEPS; step++) {
      if (start + step * 4 >= matrix.num_blocks) break;
      const u32 index = start + step * 4 + threadIdx.x % 4;
      uint2 scaled[2 * TILES];
#pragma unroll
      for (u32 quarter = 0; quarter < 4; quarter++) {
        uint4 w[2 * TILES], x[GROUPS] = {};
#pragma unroll
        for (u32 i = 0; i < GROUPS; i++) {
          if (index < matrix.num_blocks) x[i] = __ldg(reinterpret_cast<const uint4*>(rows[i] + index * BLOCK) + quarter);
        }
#pragma unroll
        for (u32 i = 0; i < 2 * TILES; i++) {
          if (quarter == 0 || (quarter == 2 && Weights::HAS_HALVES)) {
            const float2 exact = blocks[step][i].scale_and_shift(matrix, quarter / 2);
            scaled[i] = {pack<T>(exact.x, exact.x), pack<T>(exact.y, exact.y)};
          }
          w[i] = blocks[step][i].template weights<T>(matrix, quarter, scaled[i]);
        }
#pragma unroll
        for (u32 i = 0; i < TILES * GROUPS; i++) {
          const u32 tile = i / GROUPS, group = i % GROUPS;
          sums.add(tile, group, w[2 * tile], w[2 * tile + 1], x[group]);
        }
      }
    }
  }
  sums.finish(own_rows, outputs);
}

// Grid: (rows, any that covers a row's blocks). Without `indices` the rows are taken in order.
template <class T, class Weights>
INLINE void dequantize(const Blocks& matrix, const u32* indices, u32 last_row, T* output) {
  const u32 index = blockIdx.y * blockDim.x + threadIdx.x;
  if (index >= matrix.num_blocks) return;
  const u32 row = indices ? min(indices[blockIdx.x], last_row) : blockIdx.x;
  Weights block;
  block.load(matrix, matrix.rows + u64(row) * matrix.row_bytes, index);
  output += (u64(blockIdx.x) * matrix.num_blocks + index) * BLOCK;
#pragma unroll
  for (u32 quarter = 0; quarter < 4; quarter++) store(output + 8 * quarter, block.floats(matrix, quarter));
}

// Named by the family, a block's matrix rows and its rows of the input. A least of 1 block for a multiprocessor keeps the
// driver from spilling registers to fit two. With 4 plain bits it may choose, since two then fit an RTX 4090 unspilled.
#define BLOCK_PRODUCT(T, FAMILY, MATRIX_ROWS, ROWS)                                                           \
  extern "C" __global__ void __launch_bounds__(MAX_PRODUCT_WARPS * WARP, (std::is_same_v<Weights, Block<4>> ? 0 : 1)) \
      blocks_##FAMILY##_##MATRIX_ROWS##x##ROWS##_##T(Blocks matrix, const T* x, Outputs outputs) {            \
    multiply<T, Weights, MATRIX_ROWS / 16, ROWS / 8>(matrix, x, NextRows(ROWS, outputs), outputs);            \
  }
#define BLOCK_PRODUCTS(T, FAMILY) BLOCK_PRODUCT(T, FAMILY, 16, 8) BLOCK_PRODUCT(T, FAMILY, 32, 16) BLOCK_PRODUCT(T, FAMILY, 32, 32)
#define DEQUANTIZE(T, FAMILY)                                                                                        \
  extern "C" __global__ void dequantize_##FAMILY##_##T(Blocks matrix, const u32* indices, u32 last_row, T* output) { \
    dequantize<T, Weights>(matrix, indices, last_row, output);                                                       \
  }
#define BLOCK_KERNELS(FAMILY) \
  BLOCK_PRODUCTS(bf16, FAMILY) BLOCK_PRODUCTS(f16, FAMILY) DEQUANTIZE(bf16, FAMILY) DEQUANTIZE(f16, FAMILY) DEQUANTIZE(f32, FAMILY)
