# The twin of ../screenshot-diff-sft.yaml, on a tiny seeded model and drawn screens.
expspec: 1
name: mini-screenshot-diff
description: Say which widget opened or closed between two frames.
method: sft

model:
  path: models/vision
data:
  train:
    path: screenshot-diff/train.jsonl
    origin: screenshot-diff/make.py
    licence: Apache-2.0
    labeller: the script that drew the frames
  eval:
    path: screenshot-diff/dev.jsonl
    origin: screenshot-diff/make.py
    licence: Apache-2.0
    labeller: the script that drew the frames

train:
  learning_rate: 5e-3
  epochs: 3
  batch_size: 8
  precision: fp32
  save_every: 4
lora: {rank: 32, alpha: 64}
vision:
  max_pixels: 1024
  tower: frozen
sft: {max_tokens: 128, loss_on: completion}
eval:
  scorer: {builtin: loss}
  group: video

target:
  device: cpu
expect:
  min_effective_share: 1
