"""The adapter to TRL, transformers and accelerate.

This is the only code that names a private attribute or a helper module of those libraries, and the only code that
knows how their releases differ.

- `types`: the public attributes of live trainers that expspec uses, for mypy
- `check`: the names and signatures that the adapter needs, checked before a model is loaded
- `releases`, `cpu_kernel`: what makes every TRL release train the same experiment
- `trainer`, `sft`, `grpo`: hooks into a trainer
- `helpers`, `engines`: helper functions of TRL, and private parts of accelerate, torch and DeepSpeed
"""
