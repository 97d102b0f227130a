#include "experts.cuh"

using Weights = Block<8>;
EXPERT_BLOCK_KERNELS(8)
