"""`longstraw doctor` tries each fast path of this machine against its reference, and exits with 1 if any fails."""

import sys
from collections.abc import Sequence

from longstraw.cli.output import print_result
from longstraw.cli.parser import Parser
from longstraw.config.settings import LongStrawConfig

SUMMARY = "Try and time this machine's kernels, tiers, graphs and collectives."

_FLAGS = {
    "device": "auto, cpu or cuda. Default: auto.",
    "dtype": "auto, bfloat16, float16 or float32. Default: auto.",
    "num_gpus": "How many ranks try the collectives. Default: one for each GPU.",
    "offload_dir": "The folder whose disk is tried. Default: the system's temporary folder.",
}


def run(argv: Sequence[str]) -> int:
    parser = Parser("doctor", SUMMARY)
    for name, text in _FLAGS.items():
        parser.add_argument(f"--{name}", metavar="VALUE", help=text)
    parser.add_json_flag()
    arguments = parser.parse(argv)
    config = LongStrawConfig(**{name: value for name in _FLAGS if (value := getattr(arguments, name)) is not None})

    import torch

    from longstraw.doctor.report import examine
    from longstraw.models.devices import choose_device, choose_dtype, explaining_memory
    from longstraw.parallel.launch.resources import require_devices
    from longstraw.state.tiers.storage import scratch_folder

    device = choose_device(config.device)
    require_devices(config.parallel)
    ranks = torch.cuda.device_count() if device.type == "cuda" and arguments.num_gpus is None else config.num_gpus
    with explaining_memory("The checks need about 3 GiB. End the device's other work."):
        report = examine(
            device,
            choose_dtype(config.dtype, device),
            ranks,
            scratch_folder(config.offload_dir),
            on_check=lambda check: print(f"{check.name}: {check.status}", file=sys.stderr),
        )
    print_result(report, arguments.json)
    return 0 if report.passed else 1
