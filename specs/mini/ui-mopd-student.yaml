# The twin of ../ui-mopd/student.yaml, on a tiny seeded model and drawn screens.
# Its teachers are the merged runs of ui-mopd/desktop-teacher.yaml and ui-mopd/mobile-teacher.yaml.
expspec: 1
name: mini-ui-mopd-student
description: Press the lit button with the platform's gesture, by DAPO and one teacher for each platform.
role: student
method: grpo

model:
  path: models/vision
  sha256: "3ee01c1fbee99cef1dd1837744570dbc800b42f657224a1fbf952b7c412d15ff"
  lineage: {data: []}  # seeded weights, never trained
data:
  train:
    path: ui-mopd/prompts.jsonl
    sha256: "19e097631cf3cfa9dc8843e917e723ccb3a0911e83f2f10c29f5b2e8d2d4b4a9"
    rows: 16
    origin: ui-mopd/make.py
    licence: Apache-2.0
    labeller: the script that drew the screens
  eval:
    path: ui-mopd/dev.jsonl
    sha256: "2374e170db64dccc695e92fdd983ee38f8da9204674739ca89633fbd6c278c7e"
    rows: 8
policy:
  roles: {forbid: auxiliary}
  licences: {allow: Apache-2.0}

train: {learning_rate: 3e-3, steps: 200, schedule: constant, precision: fp32, activation_checkpointing: false, save_every: 100}
vision: {max_pixels: 1024, tower: frozen}
grpo:
  group_size: 8
  prompts_per_rollout: 4
  max_completion_tokens: 4
  rewards:
    - function: "ui-mopd/rewards.py:action"
      sha256: "456d96de8a9e827baad8310986f2a9f67669464b6680a01e4dfdc66b01066621"
  loss_type: dapo
  clip_high: 0.28
  overlong: {buffer_tokens: 1, weight: 0.1}
  dynamic_sampling: {max_retries: 1}
  teachers:
    desktop:
      path: ui-mopd/teachers/desktop
      sha256: "1f8ec095bf69de6224e3f0773869968216d039b8c954b10b0fe2d7a926c187b8"
    mobile:
      path: ui-mopd/teachers/mobile
      sha256: "32d7ac5d3dbdcf9df094f6cdc33ae657f04bcbfd69f87fa94a4d19d2c5ae3902"
  routing: {column: platform}
eval:
  every: 40
  category: platform

target:
  device: cpu
expect:
  min_effective_share: 0.9
