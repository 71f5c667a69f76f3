# The authors shipped this arm's last save, at step 3,100. expspec exports the final step, 3,125.
extends: base.yaml
name: evogame-s1-split
description: Generation, with long trajectories cut into sliding windows beforehand.
data:
  train: {path: corpora/s1_split_train.jsonl, rows: 3125}
sft:
  max_tokens: 33792
