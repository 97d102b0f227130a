#include "experts.cuh"

using Weights = Block<3>;
EXPERT_BLOCK_KERNELS(3)
