#include "experts.cuh"

using Weights = Block<4, true>;
EXPERT_BLOCK_KERNELS(table4)
