"""Looking up a spec's GPU."""

import re
from dataclasses import dataclass, replace

from expspec.core.text import closest
from expspec.plan.hardware.gpu_table import FIRST_CARDS, LATER_CARDS, MIG_CARDS, MIG_SIZES, Card
from expspec.spec.model import Spec

GIB = 2**30

# Words in product names that do not distinguish the GPUs in the table.
_FILLER = re.compile(r"NVIDIA|TESLA|GEFORCE|GENERATION|PCIE|SXM\d?|HBM\dE?")
_AMD_FILLER = ("AMD", "INSTINCT", "RADEON", "OAM", "VF")
_AMD = re.compile(r"\b(AMD|RADEON|INSTINCT|MI\d{2,3}|RX ?\d{4}|W\d{4})", re.IGNORECASE)
_MIG = re.compile(r"(.+?)[\s_-]+(?:MIG[\s_-]*)?(?:\dc\.)?(\dg\.([1-9]\d{0,2})gb)(?:[+-][a-z.]+)?", re.IGNORECASE)
_COUNT = re.compile(r"^GPU:|^\d+\s*[X×]\s*|\s*[:X×]\s*\d+$", re.IGNORECASE)


@dataclass(frozen=True)
class Gpu:
    """A GPU type. `memory` is the bytes that CUDA can allocate. `mig` is a slice's profile, such as `3g.40gb`."""

    name: str
    memory: int
    capability: tuple[int, int]
    skypilot: str
    slurm: str
    reports_as: str
    mig: str | None = None

    def matches(self, torch_device_name: str) -> bool:
        """Whether `torch.cuda.get_device_name()` names this GPU. Matches whole words, so an L40S is not an L4."""
        parts = (self.reports_as, self.mig) if self.mig else (self.reports_as,)
        return all(_has_words(torch_device_name, part) for part in parts)

    @property
    def capability_text(self) -> str:
        return "{}.{}".format(*self.capability)

    @property
    def is_amd(self) -> bool:
        return bool(_AMD.search(f"{self.name} {self.reports_as}"))


def _words(name: str) -> list[str]:
    return [word for word in re.findall(r"[A-Z0-9]+", name.upper()) if not _FILLER.fullmatch(word)]


def _has_words(name: str, part: str) -> bool:
    wanted, words = "".join(_words(part)), _words(name)
    return any("".join(words[i:j]) == wanted for j in range(len(words) + 1) for i in range(j))


def _key(name: str) -> str:
    return "".join(word for word in _words(name) if word not in _AMD_FILLER)


def _gpu(card: Card) -> Gpu:
    major, minor = divmod(round(card.capability * 10), 10)
    plain = re.sub(r"[^\w.-]", "", card.name)
    memory = round(card.gib * GIB)
    return Gpu(card.name, memory, (major, minor), plain, card.slurm or plain.lower(), card.reports_as or card.name)


_CARDS = (*FIRST_CARDS, *LATER_CARDS)
GPUS = tuple(map(_gpu, _CARDS))
_BY_KEY = {_key(name): gpu for card, gpu in zip(_CARDS, GPUS, strict=True) for name in (card.name, *card.aliases)}


def gpu_named(name: str) -> Gpu | None:
    """Look up a GPU or a MIG slice, ignoring case and spacing. The name that the driver reports also works."""
    if sliced := _MIG.fullmatch(name):
        return _slice(_card_named(sliced[1]), sliced[2].lower(), int(sliced[3]))
    return _card_named(name)


def _card_named(name: str) -> Gpu | None:
    key = re.sub(r"^RTX(?=A\d{4}$)", "", _key(name))
    return _BY_KEY.get(key) or _BY_KEY.get(f"RTX{key}")


def _slice(card: Gpu | None, profile: str, nominal: int) -> Gpu | None:
    if card is None or card.name.partition("-")[0] not in MIG_CARDS:
        return None
    memory = round(MIG_SIZES.get(card.name, {}).get(nominal, nominal) * GIB)
    return replace(card, name=f"{card.name}-MIG-{profile}", memory=memory, slurm=f"{card.slurm}_{profile}", mig=profile)


def gpu_of(spec: Spec) -> Gpu | None:
    """The target's GPU, with the overrides in `target.gpu`. None for a CPU or an unknown GPU."""
    name, facts = spec.target.device, spec.target.gpu
    known = gpu_named(name)
    if name == "cpu" or facts is None:
        return known
    if facts.memory_gib and facts.compute_capability:
        # Specs from before a card was in the table describe it in full, and must keep the names that schedulers got.
        is_first = known is not None and any(card.name == known.name for card in FIRST_CARDS)
        known = known if is_first else _gpu(Card(name, facts.memory_gib, facts.compute_capability))
    if known is None:
        return None
    sized = _gpu(Card(name, facts.memory_gib or 0, facts.compute_capability or 0))
    return replace(
        known,
        memory=sized.memory if facts.memory_gib else known.memory,
        capability=sized.capability if facts.compute_capability else known.capability,
        skypilot=facts.skypilot_name or known.skypilot,
        slurm=facts.slurm_name or known.slurm,
        reports_as=facts.reports_as or known.reports_as,
    )


def suggestion(name: str) -> str | None:
    """The device that an unknown name such as `8xH100` stands for. Never a similar name, which is another card."""
    if gpu := gpu_named(_COUNT.sub("", name)):
        return gpu.name
    return "cpu" if name.lower() != "gpu" and closest(name, ["cpu"]) else None
