# The bundled Meta-World policy's success in each MT10 task, with no latency.
policy: metaworld-mt10
env: metaworld/mt10
episodes: 20
decoding: [plain, exact, relaxed, draft]
