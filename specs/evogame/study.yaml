# The second round.
expspec: 1
study: evogame
description: Does adding planning, and then repair, to the corpus give better games?
vary: [data.train]
known_confounds: [sft.max_tokens]  # lower in s1-split
arms:
  s1-split: s1-split.yaml
  s1-baseline: s1-baseline.yaml
  s2-gen-plan: s2-gen-plan.yaml
  s3-gen-plan-repair: s3-gen-plan-repair.yaml
