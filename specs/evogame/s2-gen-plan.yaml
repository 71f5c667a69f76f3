extends: base.yaml
name: evogame-s2-gen-plan
description: Generation and planning.
data:
  train: {path: corpora/s2_both_engines.jsonl, rows: 1602}
