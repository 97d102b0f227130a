#include "blocks.cuh"

using Weights = Block<6>;
BLOCK_KERNELS(6)
