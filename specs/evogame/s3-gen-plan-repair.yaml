extends: base.yaml
name: evogame-s3-gen-plan-repair
description: Generation, planning and repair.
data:
  train:
    path: corpora/s3_both_engines.jsonl
    rows: 2111
    labeller: z-ai/glm-5.3-flash  # wrote most of the repair rows; the other arms had another teacher
