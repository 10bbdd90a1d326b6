"""`longstraw verify`."""

import json
import math
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from longstraw.cli.settings import SettingsParser, settings_from
from longstraw.errors import UserError, printable

if TYPE_CHECKING:
    from longstraw.evaluate.verify import Verification

SUMMARY = "Compare the engine's gradient with plain autograd on this model."
MOST_PROMPT_TOKENS = 16_384  # plain autograd holds a score for every pair of them


def run(argv: Sequence[str]) -> int:
    parser = SettingsParser("verify", SUMMARY)
    parser.add_argument(
        "--prompt_tokens", type=int, default=256, metavar="N", help="The prompt's length. Default: 256."
    )
    parser.add_json_flag()
    arguments = parser.parse(argv)
    config = settings_from(arguments)
    if not 1 <= arguments.prompt_tokens <= MOST_PROMPT_TOKENS:
        raise UserError(f"prompt_tokens must be from 1 to {MOST_PROMPT_TOKENS:,}.")
    print("Loading the model, and running it with the engine and without.", file=sys.stderr)

    from longstraw.evaluate.verify import verify
    from longstraw.models.devices import explaining_memory

    with explaining_memory("Lower prompt_tokens, or set quantization to nf4."):
        found = verify(config, arguments.prompt_tokens)
    print(json.dumps(_as_object(found)) if arguments.json else printable(_as_text(found)))
    return 0 if found.passed else 1


def _as_object(found: "Verification") -> dict[str, Any]:
    rows = {
        name: {key: value if math.isfinite(value) else None for key, value in asdict(row).items()}
        for name in ("exact", "detached", "sampled", "stock")
        if (row := getattr(found, name))
    }
    return {
        **rows[found.config.gradient],
        "passed": found.passed,
        "tolerance": found.tolerance if math.isfinite(found.tolerance) else None,
        **rows,
        **{name: getattr(found.config, name) for name in ("model_name", "dtype", "gradient", "chunk_size")},
        **{name: getattr(found, name) for name in ("layers", "prompt_tokens", "index_topk", "attempt")},
    }


def _as_text(found: "Verification") -> str:
    config = found.config
    lowered = f", with index_topk lowered to {found.index_topk}" if found.index_topk else ""
    rows = {
        "exact": found.exact,
        "detached": found.detached,
        "sampled, one draw": found.sampled,
        f"stock {config.dtype}": found.stock,
    }
    reason = "twice the stock model's own error" if found.stock else "the limit for this model in float32"
    retried = f" This is text number {found.attempt}: the earlier ones failed." if found.attempt > 1 else ""
    return "\n".join(
        [
            f"{config.model_name} in {config.dtype} on {config.device}; layers: {found.layers}",
            f"{found.prompt_tokens:,} tokens of {found.text}, in chunks of {config.chunk_size}{lowered}",
            "",
            f"{'Against stock float32':<23}gradient error    cosine  log-probability error",
            *(
                f"{name:<23}{row.relative_error:>14.2e}{row.cosine:>10.6f}{row.logprob_error:>23.2e}"
                for name, row in rows.items()
                if row
            ),
            "",
            f"{'PASS: exact is within' if found.passed else 'FAIL: exact is not within'} {found.tolerance:.2e}, "
            f"{reason}.{retried}",
        ]
    )
