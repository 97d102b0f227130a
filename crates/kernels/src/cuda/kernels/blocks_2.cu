#include "blocks.cuh"

BLOCK_KERNELS(2)
