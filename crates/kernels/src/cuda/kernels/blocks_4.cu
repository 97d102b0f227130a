#include "blocks.cuh"

using Weights = Block<4>;
BLOCK_KERNELS(4)
