#include "blocks.cuh"

BLOCK_KERNELS(8)
