# The README's figure: conveyor success against the cost of a pass.
policy: conveyor
env: vlachunk/ConveyorSort-v0
episodes: 50
decoding: [plain, exact, relaxed, draft]
executor: [sync, async]
pass_ms: [1, 2, 4, 7, 10, 15, 25, 45, 70, 100, 160, 300]
exclude:
  - {executor: sync, decoding: [exact, relaxed, draft]}
