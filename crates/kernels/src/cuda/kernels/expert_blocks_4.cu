#include "experts.cuh"

using Weights = Block<4>;
EXPERT_BLOCK_KERNELS(4)
