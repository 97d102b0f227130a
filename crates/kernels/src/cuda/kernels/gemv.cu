// The kernels of gemv.cuh for one matrix.
#include "gemv.cuh"

// Named by a block's matrix rows and its rows of the input.
#define GEMV(T, MATRIX_ROWS, ROWS)                                                                    \
  extern "C" __global__ void __launch_bounds__(MAX_PRODUCT_WARPS * WARP)                              \
      gemv_##MATRIX_ROWS##x##ROWS##_##T(const T* weight, const T* x, u32 num_inputs, Outputs outputs) { \
    gemv<T, MATRIX_ROWS / 16, ROWS / 8>(weight, x, num_inputs, NextRows(ROWS, outputs), outputs);     \
  }
#define GEMVS(T) GEMV(T, 16, 8) GEMV(T, 16, 16) GEMV(T, 32, 8) GEMV(T, 32, 16)
GEMVS(bf16)
GEMVS(f16)
