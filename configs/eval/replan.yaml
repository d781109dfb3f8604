# How often a flow policy should plan again, when the objects and goals jump half a second into each episode.
policy: smolvla-mini
env:
  - metaworld/button-press-topdown-v3
  - metaworld/door-open-v3
  - metaworld/drawer-open-v3
  - metaworld/window-open-v3
  - metaworld/push-v3
env_options: {cameras: {corner2: 96}, move_at: 40}
episodes: 10
seed: 1000
max_ticks: 240
variants:
  - {decoding: exact, replan_ticks: 4}
  - {decoding: exact, replan_ticks: 16}
  - {decoding: exact, replan_ticks: 32}
