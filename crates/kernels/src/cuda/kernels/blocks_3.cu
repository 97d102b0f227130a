#include "blocks.cuh"

BLOCK_KERNELS(3)
