#include "blocks.cuh"

BLOCK_KERNELS(5)
