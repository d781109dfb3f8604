# The bundled Diffusion policy on PushT, with and without its draft. Its score is avg_max_reward.
policy: pusht
env: lerobot/pusht
env_options: {obs_type: environment_state_agent_pos}
episodes: 100
seed: 1000
decoding: [exact, relaxed, draft]
depth: 8
