# Relaxed decoding of a flow policy beside the cheap tricks, against compute and against latency.
policy: smolvla-mini
env:
  - metaworld/button-press-topdown-v3
  - metaworld/door-open-v3
  - metaworld/drawer-open-v3
  - metaworld/window-open-v3
  - metaworld/push-v3
env_options: {cameras: {corner2: 96}}
episodes: 20
max_ticks: 240
variants:
  - {decoding: plain}
  - {decoding: exact}
  - {decoding: relaxed}
  - {decoding: draft}
  - {decoding: exact, flow_steps: 1}
  - {decoding: exact, flow_steps: 2}
  - {decoding: exact, replan_ticks: 16}
priced_as: smolvla-cpu  # with it, an exact chunk takes 128 times pass_ms
pass_ms: [0, 1, 2]
exclude:
  - {decoding: plain, pass_ms: [1, 2]}
