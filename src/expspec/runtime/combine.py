"""The arithmetic of a TIES or DARE merge, by PEFT's routines and one tensor at a time.

`expspec merge` starts this as a process, with a request as JSON on standard input. `out` holds a copy of the base,
whose tensors are overwritten in place.
"""

import json
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from peft.utils import merge_utils

from expspec.core.jsonio import digest_of
from expspec.models.names import head_of, token_embeddings_of
from expspec.weights.combination import Combination, recipes_on, values_of
from expspec.weights.dtypes import encode
from expspec.weights.folder import read_headers, ties_head
from expspec.weights.stream import read_values

_ROUTINES = {"ties": merge_utils.ties, "dare-ties": merge_utils.dare_ties, "dare-linear": merge_utils.dare_linear}


def add_changes(out: Path, base: Path, parts: Sequence[Path], how: Combination) -> None:
    tensors, targets = read_headers(base, adapter=False), read_headers(out, adapter=False)
    recipes = [recipes_on(base, part) for part in parts]
    weights = torch.tensor(how.weights)
    # A base may store a head that it ties, which must stay equal to the embeddings.
    copies = {head_of(tensors): token_embeddings_of(tensors)} if ties_head(base) else {}
    for name, tensor in tensors.items():
        source = copies.get(name) or name
        if not any(source in made for made in recipes):
            continue
        start = torch.from_numpy(read_values(tensor)).float()
        changes = [
            torch.from_numpy(values_of(made[source])).float() - start if source in made else torch.zeros_like(start)
            for made in recipes
        ]
        # By name, so that the result does not depend on the order of the tensors or on how they are sharded.
        torch.manual_seed(int(digest_of([how.seed, source])[:15], 16))
        merged = start + _ROUTINES[how.method](changes, weights, how.density)
        target = targets[name]
        with target.file.open("r+b") as file:
            file.seek(target.offset)
            file.write(encode(merged.numpy(), target.dtype).data)


if __name__ == "__main__":
    request = json.load(sys.stdin)
    folders = [Path(part) for part in request["parts"]]
    add_changes(Path(request["out"]), Path(request["base"]), folders, Combination(**request["how"]))
