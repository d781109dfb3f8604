"""The operations of a flow policy's layers: in torch, in int16 on x86 CPUs, and fused on CUDA."""
