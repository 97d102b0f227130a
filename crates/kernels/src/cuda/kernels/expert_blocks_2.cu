#include "experts.cuh"

EXPERT_BLOCK_KERNELS(2)
