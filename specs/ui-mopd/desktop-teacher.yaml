# A published experiment: the desktop teacher of UI-MOPD, UI-MOPD/Qwen3-VL-32B-Thinking-Desktop-Teacher.
# It scored 46.3% on OSWorld. No revisions or hyperparameters were published, so the pins are missing and every
# setting is assumed. Put the data in place and run `expspec pin`.
expspec: 1
name: ui-mopd-desktop-teacher
description: SFT on the desktop part of Uni-GUI.
role: teacher
method: sft

model:
  repo: Qwen/Qwen3-VL-32B-Thinking
  config: ../configs/qwen3-vl-32b.json
  lineage: {}  # a general-purpose model, where the lineage starts
data:
  train:
    path: uni-gui/desktop.jsonl  # assumed name
    origin: Uni-GUI, desktop part

train:  # all assumed
  learning_rate: 1e-5
  epochs: 1
  batch_size: 64
  save_every: 200
vision:  # all assumed
  max_pixels: 2097152
  tower: frozen
sft:  # all assumed
  max_tokens: 8192

target:  # all assumed
  device: B200
  devices_per_node: 8
  strategy: fsdp2
  average_head_gradient: true
