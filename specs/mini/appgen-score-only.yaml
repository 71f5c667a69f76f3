# The published run's fault, in small: every episode is played and scored, and none is trained on.
# The job stops at `expect.patience`, and the verdict is a failure that names the cause.
extends: appgen.yaml
name: appgen-mini-score-only
description: The AppGen twin with every episode marked score-only. It must fail.
grpo:
  environment:
    args: {score_only: true}
