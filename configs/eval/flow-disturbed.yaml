# The suite `flow`, but the objects and goals jump half a second into each episode.
policy: smolvla-mini
env:
  - metaworld/button-press-topdown-v3
  - metaworld/door-open-v3
  - metaworld/drawer-open-v3
  - metaworld/window-open-v3
  - metaworld/push-v3
env_options: {cameras: {corner2: 96}, move_at: 40}
episodes: 20
max_ticks: 240
variants:
  - {decoding: exact}
  - {decoding: relaxed}
  - {decoding: draft}
  - {decoding: exact, flow_steps: 1}
  - {decoding: exact, flow_steps: 2}
  - {decoding: exact, replan_ticks: 16}
priced_as: smolvla-cpu
pass_ms: [0, 1, 2]
