"""As a program: writes an exported policy's chunk for the observation and the noise in an .npz file.

run_exported.py FOLDER INPUTS.npz TASK OUT.npy
"""

import sys

import numpy as np

import vlachunk

folder, inputs, task, out = sys.argv[1:]
stored = np.load(inputs)
policy = vlachunk.load_policy(folder, depth=0)
earlier, present = (
    {
        "pixels": {name: stored[f"{moment}.{name}"] for name in policy.spec.cameras},
        "agent_pos": stored[f"{moment}.state"],
    }
    for moment in range(2)
)
np.random.standard_normal = lambda shape: stored["noise"][: shape[0]].reshape(shape)
np.save(out, policy.predict(present | {"history": [earlier]}, task).actions)
assert not {"torch", "lerobot"} & sys.modules.keys()
