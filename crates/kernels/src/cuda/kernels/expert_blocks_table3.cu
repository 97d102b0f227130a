#include "experts.cuh"

using Weights = Block<3, true>;
EXPERT_BLOCK_KERNELS(table3)
