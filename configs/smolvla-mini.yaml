# The recipe behind the bundled `smolvla-mini` policy. docs/training.md explains each key.
collect:
  # The puck is small, so its task is named again, for more of the episodes.
  env:
    - metaworld/button-press-topdown-v3
    - metaworld/door-open-v3
    - metaworld/drawer-open-v3
    - metaworld/window-open-v3
    - metaworld/push-v3
    - metaworld/push-v3
  episodes: 1800
  frame_every: 8
  seed: 0
  disturbed_share: 0.8

policy:
  type: smolvla
  chunk_steps: 32
  camera: corner2
  patch_size: 8
  scale_factor: 6
  vision: {layers: 1, hidden_size: 64, intermediate_size: 192, heads: 2}
  text: {layers: 4, hidden_size: 128, intermediate_size: 256, heads: 4}

train:
  seed: 0
  encoder: {steps: 3000, batch_size: 96, learning_rate: 0.003}
  decoder: {steps: 2500, batch_size: 96, learning_rate: 0.002}

distill:
  seed: 0
  episodes: 900
  hidden_size: 256
  draft: {steps: 3600, batch_size: 128, learning_rate: 0.002}
