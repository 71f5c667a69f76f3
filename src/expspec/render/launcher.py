"""The scripts that start a job."""


from expspec.core.record import ALREADY_FINISHED, STOP_REQUEST
from expspec.plan.plan import Plan
from expspec.render.engine import engine_environment, engine_files, needs_launcher
from expspec.render.templating import render


def launcher_files(plan: Plan) -> dict[str, bytes]:
    target = plan.spec.target
    launch = render(
        "launch.sh",
        version=plan.version,
        digest=plan.contract.digest,
        environment=environment(plan),
        cpu_ranks=target.devices_per_node if target.device == "cpu" else 0,
        through_launcher=needs_launcher(plan),
        finished_code=ALREADY_FINISHED,
        stop_request=STOP_REQUEST,
    )
    return {"launch.sh": launch, **engine_files(plan)}


def environment(plan: Plan) -> dict[str, str]:
    values = {"HF_HUB_DISABLE_TELEMETRY": "1", "PYTHONDONTWRITEBYTECODE": "1", "TOKENIZERS_PARALLELISM": "false"}
    return values | engine_environment(plan)
