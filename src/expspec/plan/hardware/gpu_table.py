"""The known GPUs. docs/gpus.md gives the source of each size, and a test holds that page to these rows."""

from typing import NamedTuple


class Card(NamedTuple):
    """`slurm` and `reports_as` default to the name. `aliases` are other names, such as the driver's."""

    name: str
    gib: float
    capability: float
    slurm: str | None = None
    reports_as: str | None = None
    aliases: tuple[str, ...] = ()


# A card's size decides the default micro-batch, which affects the weights. So a released size never changes.
# A bare V100 or A100 is the smaller card, as in SkyPilot; a job that asks for it also accepts the larger one.
FIRST_CARDS = (
    Card("T4", 14.6, 7.5),
    Card("V100", 15.8, 7.0, aliases=("V100-16GB",)),
    Card("V100-32GB", 31.7, 7.0, slurm="v100"),
    Card("A10", 22.0, 8.6),
    Card("A10G", 22.0, 8.6),
    Card("L4", 22.0, 8.9),
    Card("RTX3090", 23.6, 8.6),
    Card("RTX4090", 23.6, 8.9),
    Card("RTX5090", 31.4, 12.0),
    Card("A40", 44.4, 8.6),
    Card("A6000", 47.4, 8.6),
    Card("L40", 44.4, 8.9),
    Card("L40S", 44.4, 8.9),
    Card("A100", 39.5, 8.0, aliases=("A100-40GB",)),
    Card("A100-80GB", 79.2, 8.0, slurm="a100", aliases=("A100-80G",)),
    Card("H100", 79.2, 9.0, aliases=("H100-80GB",)),
    Card("H100-NVL", 93.1, 9.0, slurm="h100"),
    Card("H20", 95.0, 9.0),
    Card("H200", 139.8, 9.0, aliases=("H200-141GB",)),
    Card("B200", 178.4, 10.0),
)
_EDITIONS = ("", "Server Edition", "Workstation Edition", "Max-Q Workstation Edition")
LATER_CARDS = (
    Card("P100", 15.9, 6.0, aliases=("P100-16GB",)),
    Card("A30", 24.0, 8.0),
    Card("A800", 79.2, 8.0, aliases=("A800-80GB",)),
    Card("L20", 48.0, 8.9),
    Card("H800", 79.2, 9.0, aliases=("H800-80GB",)),
    Card("H20-3e", 141.0, 9.0, slurm="h20"),
    Card("H200-NVL", 139.8, 9.0, slurm="h200"),
    Card("GH200", 95.0, 9.0, aliases=("GH200-96GB", "GH200-120GB", "GH200-480GB")),
    Card("GH200-144GB", 144.0, 9.0, slurm="gh200", reports_as="GH200", aliases=("GH200-144G",)),
    Card("GB200", 184.3, 10.0),
    Card("B300", 267.7, 10.3, aliases=("B300-AC",)),
    Card("GB300", 276.6, 10.3),
    Card("A4000", 15.7, 8.6),
    Card("A4500", 20.0, 8.6),
    Card("A5000", 23.7, 8.6),
    Card("A5500", 24.0, 8.6),
    Card("Quadro-RTX6000", 23.7, 7.5, slurm="rtx6000"),
    Card("Quadro-RTX8000", 47.5, 7.5, slurm="rtx8000", aliases=("RTX8000",)),
    Card("Titan-RTX", 23.7, 7.5),
    Card("RTX2000-Ada", 16.0, 8.9),
    Card("RTX4000-Ada", 20.0, 8.9),
    Card("RTX6000-Ada", 48.0, 8.9),
    Card("RTXPRO6000", 96.0, 12.0, aliases=tuple(f"RTX PRO 6000 Blackwell {edition}" for edition in _EDITIONS)),
    Card("RTX2080Ti", 10.8, 7.5),
    Card("RTX3060", 12.0, 8.6),
    Card("RTX3070", 7.8, 8.6),
    Card("RTX3080", 9.8, 8.6),
    Card("RTX3080Ti", 12.0, 8.6),
    Card("RTX3090Ti", 24.0, 8.6),
    Card("RTX4060", 8.0, 8.9),
    Card("RTX4060Ti", 8.0, 8.9),
    Card("RTX4060Ti-16GB", 16.0, 8.9, slurm="rtx4060ti", reports_as="RTX4060Ti"),
    Card("RTX4070", 12.0, 8.9, aliases=("RTX4070-Super",)),
    Card("RTX4070Ti", 12.0, 8.9),
    Card("RTX4070Ti-Super", 16.0, 8.9),
    Card("RTX4080", 15.6, 8.9, aliases=("RTX4080-Super",)),
    Card("RTX5060Ti", 8.0, 12.0),
    Card("RTX5060Ti-16GB", 16.0, 12.0, slurm="rtx5060ti", reports_as="RTX5060Ti"),
    Card("RTX5070", 12.0, 12.0),
    Card("RTX5070Ti", 16.0, 12.0),
    Card("RTX5080", 16.0, 12.0),
    # For AMD, the capability is the major and minor version that torch reports. An MI250's two dies are two devices.
    Card("MI100", 32.0, 9.0),
    Card("MI210", 64.0, 9.0),
    Card("MI250", 64.0, 9.0),
    Card("MI250X", 64.0, 9.0, aliases=("MI250X/MI250",)),
    Card("MI300A", 128.0, 9.4),
    Card("MI300X", 192.0, 9.4),
    Card("MI325X", 256.0, 9.4),
    Card("MI350X", 288.0, 9.5),
    Card("MI355X", 288.0, 9.5),
    Card("RX7900XTX", 24.0, 11.0),
    Card("W7900", 48.0, 11.0, aliases=("PRO W7900", "PRO W7900 Dual Slot")),
)

MIG_CARDS = (
    "A30",
    "A100",
    "A800",
    "H100",
    "H800",
    "H20",
    "H200",
    "GH200",
    "B200",
    "GB200",
    "B300",
    "GB300",
    "RTXPRO6000",
)
# The GiB of a MIG slice, by its card and the GB in its profile's name. Any other slice counts as that many GiB.
MIG_SIZES = {
    "H100": {10: 9.75, 20: 19.62, 40: 39.5},
    "H100-NVL": {12: 10.75, 24: 21.62, 47: 46.38},
    "H200": {18: 16.0, 35: 32.5, 71: 69.75},
    "GH200-144GB": {18: 17.5, 36: 35.25},
    "B200": {23: 20.5, 45: 44.25},
    "GB200": {24: 20.0, 47: 45.5},
    "RTXPRO6000": {24: 23.62},
}
