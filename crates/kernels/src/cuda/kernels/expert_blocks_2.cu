#include "experts.cuh"

using Weights = Block<2>;
EXPERT_BLOCK_KERNELS(2)
