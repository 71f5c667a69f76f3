"""`grpo.environment` and `grpo.shaping`."""

import atexit
import functools
import inspect
from collections.abc import Mapping
from typing import Any

from accelerate.utils import gather_object
from datasets import concatenate_datasets

from expspec.core.errors import RuleViolation
from expspec.features.agents.rules import FIELD, FOLLOWS_PROTOCOL, Methods, protocol_findings
from expspec.features.agents.runtime import trainer as episodic
from expspec.features.agents.runtime.environments import Environments, factory_of
from expspec.features.agents.runtime.episode import opening_of
from expspec.features.agents.runtime.heldout import Result, make_runner, run_held_out_rows
from expspec.features.agents.runtime.pool import invalid_tasks, report_pool
from expspec.features.agents.runtime.rollout import RolloutRunner, prompt_token_limit
from expspec.features.agents.runtime.stats import EpisodeStats
from expspec.features.agents.runtime.tool_answers import Start, tool_answers
from expspec.features.agents.runtime.tools import count_calls, reset_for, tools_of
from expspec.features.evaluation.runtime.generation import HeldOutGenerator, isolated_eval
from expspec.features.evaluation.settings import Scoring
from expspec.runtime.compat.grpo import log_tool_results_as_text
from expspec.runtime.compat.trainer import sees_images
from expspec.runtime.compat.types import GrpoArguments, GrpoTrainer
from expspec.runtime.dataset.columns import as_dataset
from expspec.runtime.job import Build, Declared, Feature, Job
from expspec.runtime.setup.rewards import observed_weight
from expspec.sources.datasets import training_fields
from expspec.sources.rows import Row
from expspec.sources.system_prompt import with_system_prompt


class TaskPoolMixin(GrpoTrainer):
    """Drops invalid tasks at the one moment when the process group exists and no sampler has seen the rows."""

    def __init__(self, *, args: GrpoArguments, train_dataset: Any, episodes: "Episodes", **keywords: Any) -> None:
        super().__init__(args=args, train_dataset=episodes.valid_tasks(train_dataset, args), **keywords)


class Episodes(Feature[GrpoTrainer]):
    """Creates the environment, adds its rewards, and records the episodes."""

    needs = ("agents",)

    def applies(self) -> bool:
        return self.spec.grpo is not None and self.spec.grpo.environment is not None

    def configure(self, build: Build) -> None:
        grpo, job = self.spec.grpo, self.job
        assert grpo is not None and grpo.environment is not None
        self.section, self.shaping = grpo.environment, grpo.shaping
        self.system = job.pinned.text("prompt") if self.spec.prompt else None
        target = job.function(FIELD)
        self.factory = factory_of(target, self.section, {name: _rows(job, name) for name in self.section.data})
        self.environments = Environments(self.factory, self.section, sees_images=True)
        atexit.register(self.environments.close)  # also after a stop or a crash
        if inspect.isclass(target):
            methods = _methods(target)
        else:  # a function that makes instances
            methods = {**_methods(type(self.environments.instance(0))), "__init__": None}
        job.writer.report(*protocol_findings(grpo, methods))
        self.environments.instance(0)  # if it cannot be created, fail now, with its traceback

        if self.section.protocol == "tools":
            build.keywords["environment_factory"] = self.factory
            build.arguments["max_tool_calling_iterations"] = self.section.max_steps
        else:
            weights = {episodic.environment: self.section.weight}
            weights |= {episodic.shaping: self.shaping.weight} if self.shaping else {}
            build.keywords["reward_funcs"] = [*build.keywords["reward_funcs"], *weights]
            build.arguments["reward_weights"] = [*build.arguments["reward_weights"], *weights.values()]
            build.mixins.append(episodic.EpisodeMixin)
        build.mixins.append(TaskPoolMixin)
        build.keywords["episodes"] = self

    def valid_tasks(self, dataset: Any, args: GrpoArguments) -> Any:
        has_prompts = "prompt" in dataset.column_names
        prompts = dataset["prompt"][:] if has_prompts else [None] * len(dataset)
        opened = as_dataset([self._opened({"prompt": prompt}) for prompt in prompts])
        rest = dataset.remove_columns("prompt") if has_prompts else dataset
        dataset = concatenate_datasets([rest, opened], axis=1) if rest.column_names else opened
        if not self.job.record.has_plan:  # `expspec eval` builds the trainer, and launches no training
            return dataset
        at_once = args.generation_batch_size // args.world_size
        invalid = invalid_tasks(self.environments, dataset, args.distributed_state, at_once)
        report_pool(self.job, len(dataset), invalid)
        return dataset.select([index for index in range(len(dataset)) if index not in invalid])

    def attach(self, trainer: GrpoTrainer) -> None:
        self.environments.sees_images = sees_images(trainer)
        self.job.held_out_scorer = lambda rows: self.run_held_out(trainer, rows)
        stats = EpisodeStats(self.job, trainer)
        self.job.recorder.listeners.append(stats.stop_if_dead)
        if isinstance(trainer, episodic.EpisodeMixin):
            trainer.runner = self._runner(trainer, trainer.max_completion_length)
            trainer.shaping, trainer.on_rollout = self.shaping, stats.episodes
            return
        count_calls(trainer, stats.calls)
        log_tool_results_as_text(trainer)
        self.job.held_out_with_tools = functools.partial(tool_answers, trainer, self._start)
        if (column := self._reward_column(trainer)) is not None:
            trainer.reward_weights[column] = self.section.weight
        elif self._scores_held_out() and not hasattr(self.environments.instance(0), "success"):
            message = f"`{self.section.symbol}` has neither `get_reward` nor `success` for scoring held-out tasks."
            fix = "Add one, or score them by `grpo.rewards`, with `eval.scorer: {builtin: reward}`."
            raise RuleViolation(FOLLOWS_PROTOCOL.fail(message, fix=fix, field="data.eval"))

    def _scores_held_out(self) -> bool:
        return Scoring.of(self.job.plan.contract).kind == "environment"

    def _start(self, slot: int, row: Row) -> Start:
        environment = self.environments.instance(slot)
        task = {name: value for name, value in self._opened(row).items() if name != "reference" or value is not None}
        return Start(reset_for(environment, task), list(tools_of(environment).values()), environment)

    def observe(self, trainer: GrpoTrainer) -> Mapping[str, Any]:
        """The record also has each episode's context and shaping reward, which `verify` compares with the spec."""
        stepped, live, column = self.section.protocol == "steps", self.section, self._reward_column(trainer)
        tasks = sum(self.job.inputs.rows[field] for field in training_fields(self.spec))
        observed = {
            "protocol": "tools" if trainer.environment_factories else "steps",
            "weight": 1.0 if column is None else observed_weight(trainer, column, live.weight),
            "max_steps": Declared(live.max_steps) if stepped else trainer.max_tool_calling_iterations,
            **{n: Declared(getattr(live, n)) for n in ("args", "prompt_profile", "history", "order", "coordinates")},
            "pool.requested": live.pool.requested and tasks,
            "pool.min_valid": live.pool.min_valid and min(live.pool.min_valid, len(trainer.train_dataset)),
        }
        observed = {f"{FIELD}.{name}": value for name, value in observed.items()}
        if isinstance(trainer, episodic.EpisodeMixin) and trainer.shaping:
            weight = observed_weight(trainer, trainer.reward_funcs.index(episodic.shaping), trainer.shaping.weight)
            observed |= {f"grpo.shaping.{name}": Declared(value) for name, value in trainer.shaping}
            observed |= {"grpo.shaping": True, "grpo.shaping.weight": weight}
        return observed

    def run_held_out(self, trainer: GrpoTrainer, rows: list[Row]) -> list[Result]:
        scoring = Scoring.of(self.job.plan.contract)
        rank, ranks = trainer.accelerator.process_index, trainer.accelerator.num_processes
        generator = HeldOutGenerator(trainer, scoring.max_tokens, scoring.settings.temperature)
        runner = self._runner(trainer, scoring.max_tokens)
        own = [self._opened(row) for row in as_dataset(rows).select(range(rank, len(rows), ranks))]
        size = scoring.settings.batch_size or trainer.args.generation_batch_size // ranks
        with (
            isolated_eval(trainer, self.spec.seed),
            generator.model() as (model, synced),
            trainer.accelerator.autocast(),
        ):
            results = run_held_out_rows(runner, model, generator.config, own, size, synced_gpus=synced)
        shares = gather_object([results])
        return [shares[index % ranks][index // ranks] for index in range(len(rows))]

    def _runner(self, trainer: GrpoTrainer, max_tokens: int) -> RolloutRunner:
        options = {"chat_template": trainer.chat_template, **trainer.chat_template_kwargs}
        max_prompt_tokens = prompt_token_limit(trainer.model, max_tokens)
        if trainer.use_vllm and (limit := trainer.args.vllm_max_model_length):
            max_prompt_tokens = min(max_prompt_tokens or limit, limit - max_tokens)
        return make_runner(self.environments, trainer.processing_class, options, max_prompt_tokens, gather_object)

    def _opened(self, row: Row) -> Row:
        """The row with its prompt as a conversation, whether it had a conversation, plain text or no prompt."""
        row = row | {"prompt": opening_of(row)}
        lacks_system = self.system is not None and row["prompt"][0]["role"] != "system"
        return with_system_prompt(row, self.system or "", "grpo") if lacks_system else row

    def _reward_column(self, trainer: GrpoTrainer) -> int | None:
        if self.section.protocol == "steps":
            return int(trainer.reward_funcs.index(episodic.environment))
        return len(trainer.reward_funcs) - 1 if hasattr(self.environments.instance(0), "get_reward") else None


def _rows(job: Job, name: str) -> list[Row]:
    """Rows for the environment, unchanged from the file and without the system prompt."""
    return [row for _, _, row in job.pinned.rows(f"{FIELD}.data.{name}")]


def _methods(kind: type) -> Methods:
    methods: dict[str, frozenset[str] | None] = {}
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        parameters = inspect.signature(method).parameters
        open_ended = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        methods[name] = None if open_ended else frozenset(parameters)
    return methods
