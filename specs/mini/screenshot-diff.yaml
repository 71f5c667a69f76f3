# The twin of ../screenshot-diff-sft.yaml, on a tiny seeded model and drawn screens.
expspec: 1
name: mini-screenshot-diff
description: Say which widget opened or closed between two frames.
method: sft

model:
  path: models/vision
  sha256: "3ee01c1fbee99cef1dd1837744570dbc800b42f657224a1fbf952b7c412d15ff"
  lineage: {data: []}
data:
  train:
    path: screenshot-diff/train.jsonl
    sha256: "84f1807c267ffb79cee4db434a4e7113337ad345b78f2c7149f39bf125d0e08a"
    rows: 32
    origin: screenshot-diff/make.py
    licence: Apache-2.0
    labeller: the script that drew the frames
  eval:
    path: screenshot-diff/dev.jsonl
    sha256: "571bf52a295b12cc7f28ad42407df5f579df97fb6db334b699641b2968bd80e2"
    rows: 8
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
policy:
  data: {allow: [screenshot-diff/make.py]}
  licences: {allow: [Apache-2.0]}

target:
  device: cpu
expect:
  min_effective_share: 1

# `expspec serve` runs these gates. The server needs openai, uvicorn and fastapi.
serve:
  command: [transformers, serve, "{model}", --host, "{host}", --port, "{port}", --device, cpu]
  gates:
    startup_seconds: 500
    requests: 14
    concurrency: 7
    seconds: 120
    prompt: What changed?
    images: [screenshot-diff/frames/0-0.png, screenshot-diff/frames/0-1.png]
    max_completion_tokens: 16
