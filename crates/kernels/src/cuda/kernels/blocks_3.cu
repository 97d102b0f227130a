#include "blocks.cuh"

using Weights = Block<3>;
BLOCK_KERNELS(3)
