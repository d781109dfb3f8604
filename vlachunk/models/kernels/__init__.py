"""The operations of our networks: on torch, in C for x86 CPUs, and in Triton for CUDA."""
