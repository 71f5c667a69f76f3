"""A stand-in for vLLM's `LLM`, and faults in the synchronization of weights. Each is source for `train(before=...)`."""

# TRL's own code sends the weights and the requests. Like vLLM, this holds a copy of the model in its own dtype, takes
# tensors by name, and reseeds the whole process as it starts.
STAND_IN = """
import json, torch, transformers, trl.generation.vllm_generation as generation
from types import SimpleNamespace as Space

class LLM:
    def __init__(self, model, seed, tensor_parallel_size, gpu_memory_utilization, **_):
        from safetensors.torch import load_file
        from torch.func import functional_call

        dtype = torch.bfloat16
        self.weights = {name: w.to(dtype) for name, w in load_file(f"{model}/model.safetensors").items()}
        self.weights["lm_head.weight"] = self.weights["model.embed_tokens.weight"]
        network = transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(model))
        self.logits = lambda ids: functional_call(network, self.weights, (ids,)).logits[:, -1].float()
        config = Space(
            model_config=Space(model=os.environ.get("LOADED", model), dtype=dtype),
            parallel_config=Space(tensor_parallel_size=tensor_parallel_size),
            cache_config=Space(gpu_memory_utilization=gpu_memory_utilization),
        )
        worker = Space(model_runner=Space(model=self))
        self.llm_engine = Space(vllm_config=config, model_executor=Space(driver_worker=worker))
        transformers.set_seed(seed)

    def load_weights(self, weights):
        for name, tensor in weights:
            self.weights[name].copy_(tensor.detach())

    def named_parameters(self):
        return ((name, w) for name, w in self.weights.items() if name != "lm_head.weight")

    def apply_model(self, function):
        return [function(self)]

    def reset_prefix_cache(self):
        pass

    def sleep(self, level):
        for weight in self.weights.values():
            weight.fill_(torch.nan)

    def wake_up(self, tags):
        pass

    @torch.no_grad()
    def generate(self, prompts, sampling_params, use_tqdm):
        seeds = [parameters.seed for parameters in sampling_params]
        print("seeds", os.environ.get("RANK", 0), json.dumps(seeds) + "\\n", end="", flush=True)
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        ids, scores = torch.tensor([prompt["prompt_token_ids"] for prompt in prompts]), []
        for _ in range(length := sampling_params[0].max_tokens):
            logprobs = self.logits(ids).log_softmax(-1)
            tokens = torch.stack([torch.multinomial(p.exp(), 1, generator=g) for p, g in zip(logprobs, generators)])
            ids = torch.cat([ids, tokens], 1)
            scores.append(logprobs.gather(1, tokens))

        def output(row, values):
            logprobs = [{token: Space(rank=1, logprob=value)} for token, value in zip(row[-length:], values)]
            return Space(prompt_token_ids=row[:-length], outputs=[Space(token_ids=row[-length:], logprobs=logprobs)])

        return list(map(output, ids.tolist(), torch.cat(scores, 1).tolist()))

generation.LLM, generation.SamplingParams = LLM, lambda **keywords: Space(**{"seed": None} | keywords)
generation.is_vllm_available = lambda min_version=None: True
"""

_GENERATION = "\nimport trl.generation.vllm_generation as generation\n"
NEVER_SYNCS = _GENERATION + "generation.VLLMGeneration.sync_weights = lambda self: None\n"
NEVER_MERGES = _GENERATION + "generation._merge_lora = lambda module, weight: weight\n"


def never_sends(text):
    """TRL leaves out the tensors that have this in their name."""
    return f"""{_GENERATION}
_every = generation.VLLMGeneration._iter_named_params
generation.VLLMGeneration._iter_named_params = lambda self: (item for item in _every(self) if {text!r} not in item[0])
"""


def assert_in_sync(run, rollouts):
    """The run verifies, and an update reached vLLM before each of so many rollouts."""
    result = run.verified()
    assert result.json["weight_sync"] == {"checked": rollouts, "arrived": rollouts, "missed": 0}
    assert result.findings("pass", "sampler-gets-updates") and result.findings("pass", "sampler-matches-trainer")
    return result


def assert_stopped_as_stale(run, part="the model"):
    """The run was stopped at its second step, and for nothing else."""
    result = run.verify()
    [finding] = result.findings("fail")
    assert finding["rule"] == "sampler-gets-updates" and f"its copy of {part} had" in finding["message"], run.log
    assert result.json["updates"]["steps"] == 2 and result.json["logprob_gap"]["max"] < 0.2
    return result
