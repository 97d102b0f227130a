#include "blocks.cuh"

using Weights = Block<2>;
BLOCK_KERNELS(2)
