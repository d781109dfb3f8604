# The recipe behind the bundled `metaworld-mt10` policy. docs/training.md explains each key.
collect:
  # The tasks with a small object or goal are named again, for more of the episodes.
  env:
    - metaworld/mt10
    - metaworld/reach-v3
    - metaworld/reach-v3
    - metaworld/push-v3
    - metaworld/push-v3
    - metaworld/pick-place-v3
    - metaworld/pick-place-v3
    - metaworld/peg-insert-side-v3
    - metaworld/peg-insert-side-v3
  episodes: 2340
  frame_every: 5
  seed: 0
  disturbed_share: 0.8

policy:
  chunk_steps: 16
  bins: 255
  absolute_joints: [gripper]
  difference_joints: [delta_x, delta_y, delta_z]
  text_encoder: sentence-transformers/all-MiniLM-L6-v2
  channels: 32
  feature_size: 256
  trunk_size: 384
  hidden_size: 128
  intermediate_size: 384
  layers: 4
  heads: 4

train:
  seed: 0
  encoder: {steps: 4000, batch_size: 160, learning_rate: 0.002}
  decoder: {steps: 2500, batch_size: 32, learning_rate: 0.002}
  token_noise_bins: 12
  label_smoothing_bins: 2

distill:
  seed: 0
  episodes: 1000
  hidden_size: 208
  draft: {steps: 6000, batch_size: 256, learning_rate: 0.002}
