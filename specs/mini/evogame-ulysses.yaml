# evogame.yaml with the original's layers and target: linear attention, batch 1, and each row split over the devices.
# It needs bitsandbytes and DeepSpeed. The model has no vision tower, and there are two CPU ranks for the four GPUs.
extends: evogame.yaml
name: mini-evogame-ulysses

model:
  path: models/hybrid
  sha256: "890cb88a67089da14fd0b2322eb278c965e2e39f965908613451442a284821b3"
train:
  batch_size: 1
eval:  # under Ulysses the job does not evaluate
  scorer: {builtin: outside}
  category: null

target:
  devices_per_node: 2
  strategy: zero2
  sequence_parallel: 2
