# The default recipe, which made the bundled `conveyor` policy. docs/training.md explains each key.
collect:
  episodes: 2500
  seed: 0
  disturbed_share: 0.8

policy:
  chunk_steps: 12
  bins: 255
  image_size: 128
  text_encoder: sentence-transformers/all-MiniLM-L6-v2
  channels: 48
  feature_size: 256
  trunk_size: 384
  hidden_size: 128
  intermediate_size: 384
  layers: 4
  heads: 4

train:
  seed: 0
  encoder: {steps: 2600, batch_size: 256, learning_rate: 0.002}
  decoder: {steps: 3600, batch_size: 32, learning_rate: 0.002}
  token_noise_bins: 12
  label_smoothing_bins: 2

distill:
  seed: 0
  episodes: 1500
  hidden_size: 208
  draft: {steps: 12000, batch_size: 256, learning_rate: 0.002}
