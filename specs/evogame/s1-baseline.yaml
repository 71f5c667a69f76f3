extends: base.yaml
name: evogame-s1-baseline
description: Generation, in whole trajectories.
data:
  train: {path: corpora/s1_train_lf.jsonl, rows: 1294}
