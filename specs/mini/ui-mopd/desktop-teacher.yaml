# Makes teachers/desktop, which the repository holds so that the student runs at once:
#   expspec run specs/mini/ui-mopd/desktop-teacher.yaml --run-dir runs/desktop-teacher
#   expspec merge runs/desktop-teacher --out desktop
expspec: 1
name: mini-desktop-teacher
description: Click the lit button.
role: teacher
method: sft

model:
  path: ../models/vision
  sha256: "3ee01c1fbee99cef1dd1837744570dbc800b42f657224a1fbf952b7c412d15ff"
  lineage: {data: []}  # seeded weights, never trained
data:
  train:
    path: desktop.jsonl
    sha256: "cb1ff9313b8e7252fac57acdb9cb5b688fb1e87e09068f9478792050c635023c"
    rows: 8
    origin: ui-mopd/make.py
    licence: Apache-2.0
    labeller: the script that drew the screens

train: {learning_rate: 5e-3, steps: 40, batch_size: 8, precision: fp32, activation_checkpointing: false}
lora: {rank: 8, alpha: 16, train_fully: lm_head}
vision: {max_pixels: 1024}
sft: {max_tokens: 128, loss_on: completion}

target:
  device: cpu
