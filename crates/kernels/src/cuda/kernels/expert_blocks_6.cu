#include "experts.cuh"

using Weights = Block<6>;
EXPERT_BLOCK_KERNELS(6)
