#include "blocks.cuh"

using Weights = Block<3, true>;
BLOCK_KERNELS(table3)
