#include "blocks.cuh"

BLOCK_KERNELS(6)
