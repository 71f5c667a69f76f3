# The first round. The row counts are published; the files' names are assumed, and so is the arm that was replicated.
# The adapter's rank and `max_tokens` are assumed to be the second round's.
expspec: 1
study: evogame-first-round
base: base.yaml
vary: [data.train]
arms:
  gen:
    data.train: {path: corpora/gen.jsonl, rows: 409}
  gen-replicate:
    data.train: {path: corpora/gen.jsonl, rows: 409}
    seed: 1
  gen-plan:
    data.train: {path: corpora/gen_plan.jsonl, rows: 863}
  gen-plan25:  # planning cut to 25%
    data.train: {path: corpora/gen_plan25.jsonl, rows: 525}
  gen-plan-repair:
    data.train: {path: corpora/gen_plan_repair.jsonl, rows: 1008}
  gen-plan-repair-reweighted:
    data.train: {path: corpora/gen_plan_repair_reweighted.jsonl, rows: 572}
