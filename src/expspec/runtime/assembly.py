"""Building the trainer of a job from its features."""

from typing import Any

import trl

from expspec.features import import_used, used_features
from expspec.plan.methods import method_of
from expspec.runtime.compat import check
from expspec.runtime.compat.cpu_kernel import add_cpu_kernel
from expspec.runtime.compat.releases import changed_defaults, seed_model_init
from expspec.runtime.compat.trainer import compose
from expspec.runtime.compat.types import Trainer
from expspec.runtime.job import Build, Feature, Job

# Every feature, in the order in which it configures the trainer and attaches to it. A mixin that a feature adds wraps
# the mixins above it, so this is also the order of the trainer's base classes, from the innermost.
FEATURE_ORDER = (
    "runtime.setup.hardware:Hardware",  # refuses the wrong machine before a model is loaded
    "runtime.setup.pins:WatchedFiles",  # before the user's code is imported
    "features.own_code.runtime:TrainerClass",  # the user's class, which every mixin wraps
    "runtime.setup.generation:GenerationSettings",  # before anything else wraps `generate`
    "runtime.setup.model:Model",
    "runtime.probe.weightless:ServedModel",  # before anything wraps the loading of the model
    "features.added_tokens.runtime:AddedTokens",
    "features.starting_adapter.runtime:StartingAdapter",
    "features.vision.runtime.feature:PixelLimits",
    "features.vision.runtime.feature:VisionModules",
    "runtime.setup.tokens:ImageTokens",
    "runtime.setup.data:Data",
    "features.mixture.runtime:MixtureCounter",
    "runtime.setup.rewards:Rewards",
    "runtime.setup.tokens:SftTokens",  # TokenCheckMixin
    "features.dapo.runtime.feature:OverlongPenalty",  # adds a reward
    "features.agents.runtime.feature:Episodes",  # EpisodeMixin, TaskPoolMixin; adds rewards
    "features.agents.runtime.functions:Tools",
    "features.distillation.runtime.feature:Teachers",  # DistillationMixin
    "features.task_sampling.runtime:TaskSampling",  # TaskSamplingMixin: chooses the rows that the above get
    "features.dapo.runtime.feature:DynamicSampling",  # DynamicSamplingMixin: teachers score only the kept groups
    "features.vision.runtime.mixed_rows:RowsWithoutImages",
    "features.vision.runtime.tower_sync:TowerOnEveryRank",
    "runtime.setup.settings:OptimizerSettings",
    "runtime.setup.settings:SftSettings",
    "runtime.setup.settings:GrpoSettings",
    "runtime.setup.settings:Passthrough",
    "runtime.setup.settings:Trackers",
    "runtime.setup.tokens:PromptTokens",
    "runtime.setup.first_batch:FirstBatch",
    "runtime.setup.first_batch:FirstPrompts",
    "runtime.setup.samples:RolloutSamples",
    "runtime.setup.weights:WeightWatch",
    "runtime.setup.vllm:VllmSampler",
    "runtime.setup.target:Sharding",  # UlyssesMixin
    "runtime.setup.target:Fsdp2Settings",
    "runtime.setup.target:DeepSpeedSettings",
    "runtime.setup.sampling:UnshardedSampling",
    "runtime.smoke.feature:Smoke",  # adds a reward; stops a launch before the held-out rows are scored
    "features.evaluation.runtime.feature:HeldOut",
    "features.own_code.runtime:Callbacks",
    "runtime.setup.timed_checkpoints:TimedCheckpoints",  # the last callback
    "features.own_code.runtime:TrainerArguments",  # once the other arguments and mixins are known
    "runtime.setup.target:Distribution",  # OneDeviceMixin; last, so that the engine's values are the observed ones
)
_NOT_IN_A_PROBE = ("RolloutSamples", "WeightWatch", "HeldOut")


def build_trainer(job: Job, features: list[Feature[Any]]) -> Trainer:
    """Build the trainer, and append the features that took part to `features`."""
    method = method_of(job.spec)
    check.require(["recorder", "job", method.name])
    arguments = {key: dict(value) if isinstance(value, dict) else value for key, value in job.plan.trainer.items()}
    # The trainer would upload the whole run folder, before any verdict. `expspec push` uploads in its place.
    build = Build(arguments | {"output_dir": str(job.run_dir), "push_to_hub": False})
    config_class, trainer_class = getattr(trl, method.config_class), getattr(trl, method.trainer_class)
    check.require_arguments(config_class, build.arguments)
    with build.patches:
        for entry in FEATURE_ORDER:
            name, _, class_name = entry.partition(":")
            if job.plan.purpose == "probe" and class_name in _NOT_IN_A_PROBE:
                continue
            for module in import_used([name], used_features(job.spec, images=build.has_images)):
                feature = getattr(module, class_name)(job)
                if feature.applies():
                    check.require(feature.needs)
                    feature.configure(build)
                    features.append(feature)
        config_class = build.config_class or config_class
        config = config_class(**build.arguments | changed_defaults(config_class, build.arguments, job.path("model")))
        add_cpu_kernel()
        seed_model_init(config.seed)
        return compose(trainer_class, build.mixins)(args=config, **build.keywords)
