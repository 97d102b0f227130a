#include "blocks.cuh"

using Weights = Block<8>;
BLOCK_KERNELS(8)
