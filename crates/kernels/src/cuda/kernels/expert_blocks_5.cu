#include "experts.cuh"

using Weights = Block<5>;
EXPERT_BLOCK_KERNELS(5)
