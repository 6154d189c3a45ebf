"""The card that a virtual CUDA device describes itself as. Its behaviour was recorded on Hopper GPUs."""

NAME = "Virtual CUDA device (crosstrain)"
CAPABILITY = (9, 0)
MEMORY_BYTES = 80 * 2**30
MULTIPROCESSORS = 132
L2_CACHE_BYTES = 50 * 2**20
CUDA_VERSION = "13.0"
CUDNN_VERSION = 91900
