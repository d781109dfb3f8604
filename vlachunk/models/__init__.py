"""Networks and kernels: decoders, ResNets, devices and backends."""
