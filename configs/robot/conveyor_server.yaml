# For lerobot-policy-server. It has no authentication, so this listens on loopback only; see docs/loading.md.
deployment: conveyor
semantics: &units vlachunk-conveyor-v1
model:
  repo_or_path: conveyor  # a folder, a Hub id, or a bundled name, which the plugin finds
  device: cpu
zenoh:
  listen_endpoints: [tcp/127.0.0.1:7447]
features:
  - name: observation.state
    shape: [6]
    dtype: float32
    names: &joints [shoulder_pan.pos, shoulder_lift.pos, elbow_flex.pos, wrist_flex.pos, wrist_roll.pos, gripper.pos]
    semantics: *units
  - {name: observation.images.front, shape: [48, 64, 3], dtype: uint8, kind: rgb, semantics: *units}
  - {name: observation.images.wrist, shape: [48, 48, 3], dtype: uint8, kind: rgb, semantics: *units}
action_feature: {name: action, shape: [6], dtype: float32, names: *joints, semantics: *units}
