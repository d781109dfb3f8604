# SmolVLM2-500M, with LoRA at its own image size. It is meant for a GPU, and has not been run to the end.
collect:
  episodes: 2500

policy:
  backbone: HuggingFaceTB/SmolVLM2-500M-Video-Instruct
  image_size: 512
  chunk_steps: 12
  bins: 255
  channels: 32
  feature_size: 256
  trunk_size: 512

train:
  encoder: {steps: 10000, batch_size: 256, learning_rate: 0.002}
  decoder: {steps: 20000, batch_size: 32, learning_rate: 0.001}
  fine_tuning: lora
  lora_rank: 32

distill:
  episodes: 1500
  hidden_size: 256
  draft: {steps: 12000, batch_size: 256, learning_rate: 0.002}
