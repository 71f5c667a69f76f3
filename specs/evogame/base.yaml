# A published ablation: adapters that write games, whose arms may differ only in their corpus. See study.yaml.
# No revision or hash was published. Put the corpora in corpora/ and run `expspec pin` on each arm.
# The authors trained with ms-swift 4.5.2. specs/mini/evogame.yaml is a twin that runs on a CPU, and
# specs/mini/evogame-ulysses.yaml one with linear attention and this target's Ulysses.
expspec: 1
name: evogame
description: QLoRA on trajectories of game generation, planning and repair.
method: sft

model:
  repo: Qwen/Qwen3.8-27B
  config: architecture.json
data:
  # Each arm's `rows` is its published step count: one epoch at batch 1.
  train: {path: corpora/s1_train_lf.jsonl, rows: 1294}

train:
  learning_rate: 1e-4  # assumed
  epochs: 1
  batch_size: 1
  save_every: 100  # assumed, from a last save at step 3,100 of 3,125
# An adapter of 467,062,560 bytes is rank 16 in fp32 on the language model's 496 linear modules.
lora:
  rank: 16
  alpha: 32  # assumed
  targets: all-linear
  quantize: nf4
  double_quantize: true
vision:
  tower: frozen
sft:
  max_tokens: 57344
  loss_on: assistant
# A judge outside the job plays the games: platformer, topdown, metroidvania and rhythm.
eval:
  scorer: {builtin: outside}

target:
  device: H100
  devices_per_node: 4
  strategy: zero2  # assumed
  sequence_parallel: 4
  cudnn_attention: false  # it crashed on particular rows, again on every resume
stack: {flash-linear-attention: 0.6.0}  # assumed; the kernels for the 48 linear-attention layers
