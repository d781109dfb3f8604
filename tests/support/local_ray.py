"""A Ray cluster on loopback that reaches for nothing else. It prints its address, and ends with its input."""

import os
import sys
from pathlib import Path

if __name__ == "__main__":
    home = Path(sys.argv[1])
    # Without this file the head asks three clouds' metadata servers where it is, even with statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ |= {
        "HOME": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # or Ray swaps loopback for the outward address
        "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    }
    reply = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)

    import ray

    cluster = ray.init(
        "local",
        num_cpus=2,
        num_gpus=0,
        object_store_memory=100_000_000,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
    )
    print(cluster.address_info["gcs_address"], file=reply, flush=True)
    sys.stdin.read()
    ray.shutdown()
