#include "blocks.cuh"

using Weights = Block<5>;
BLOCK_KERNELS(5)
