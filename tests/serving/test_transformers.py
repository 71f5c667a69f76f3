"""The gates against a real `transformers serve`."""

import importlib.util
import threading
import time

import psutil
import pytest

from support.cli import expspec
from support.runs import train
from support.vision import vision_project

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ("openai", "uvicorn", "fastapi"))),
    reason="`transformers serve` needs openai, uvicorn and fastapi",
)
SERVER = ["transformers", "serve", "{model}", "--host", "{host}", "--port", "{port}", "--device", "cpu"]
GATES = {"requests": 6, "concurrency": 3, "seconds": 120, "prompt": "w1 w2", "max_completion_tokens": 4}


def test_one_set_passes_and_an_edit_to_the_proxy_makes_it_stale(site_of):
    site = site_of(lora={"rank": 4})
    result = site.serve(command=SERVER, proxy=site.command("proxy", "{upstream}"), gates=GATES)
    assert result.code == 0, (result.json["summary"], (site.run / "gates/1.log").read_text())
    assert result.json["gates"]["hardware"]["server"].startswith("transformers 5.")
    assert (len(site.seen("request")), site.verify().code) == (6, 0)
    site.project.write("stand_in.py", (site.project / "stand_in.py").read_text() + "# faster\n")
    after = site.verify()
    assert after.code == 3
    assert after.json["summary"] == (
        "The serving gates are stale: since they passed, the serving code in stand_in.py changed."
    )


@pytest.mark.slow
def test_an_impossible_time_fails(site):
    result = site.serve(command=SERVER, gates=GATES | {"seconds": 0.001})
    assert (result.code, result.rules("fail"), site.verify().code) == (1, {"requests-in-time"}, 1)


@pytest.mark.slow
def test_a_server_that_dies_under_load_fails(site):
    done = threading.Event()

    def kill_once_it_has_answered():
        while not done.is_set() and not site.seen("request")[3:]:
            time.sleep(0.05)
        for child in psutil.Process().children():
            if child.status() != psutil.STATUS_ZOMBIE and "--device" in child.cmdline():
                child.kill()

    killer = threading.Thread(target=kill_once_it_has_answered)
    killer.start()
    result = site.serve(command=SERVER, proxy=site.command("proxy", "{upstream}"), gates=GATES | {"requests": 2000})
    done.set()
    killer.join()
    assert {"requests-in-time", "server-stays-healthy"} <= result.rules("fail")
    assert ("the server was ended by signal 9" in result.json["summary"], site.verify().code) == (True, 1)


@pytest.mark.slow
def test_a_vision_model_answers_requests_with_two_images(tmp_path):
    project = vision_project(tmp_path / "project")
    gates = GATES | {"prompt": "Colours?", "images": ["images/red.png", "images/blue.png"]}
    run = train(project.spec("sft", {"train.steps": 30, "serve": {"command": SERVER, "gates": gates}}))
    result = expspec("serve", run.spec, run.folder, "--json")
    assert result.code == 0, (result.json["summary"], (run.folder / "gates/1.log").read_text())
