#include "blocks.cuh"

using Weights = Block<4, true>;
BLOCK_KERNELS(table4)
