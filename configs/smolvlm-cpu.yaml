# SmolVLM-256M with LoRA, on small images and few frames, so that 2 cores can show it learning.
collect:
  episodes: 500
  frame_every: 6

policy:
  backbone: HuggingFaceTB/SmolVLM-256M-Instruct
  image_size: 128
  chunk_steps: 12
  bins: 255
  channels: 64
  feature_size: 256
  trunk_size: 384

train:
  encoder: {steps: 2000, batch_size: 128, learning_rate: 0.002}
  decoder: {steps: 600, batch_size: 8, learning_rate: 0.002}
  fine_tuning: lora
  lora_rank: 16

distill:
  episodes: 100
  hidden_size: 208
  draft: {steps: 3000, batch_size: 256, learning_rate: 0.002}
