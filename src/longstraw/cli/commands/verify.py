"""`longstraw verify` compares the engine's gradient with plain autograd, and exits with 1 if they differ."""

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
MAX_PROMPT_TOKENS = 16_384  # plain autograd holds an attention score for every pair of them

_HELP_TEXTS = {
    "chunk_size": "The most tokens in one chunk. It is lowered so that the prompt has several chunks. Default: auto."
}


def run(argv: Sequence[str]) -> int:
    parser = SettingsParser("verify", SUMMARY, help_texts=_HELP_TEXTS)
    parser.add_argument(
        "--prompt_tokens",
        type=int,
        default=256,
        metavar="N",
        help="The number of tokens in the test prompt. Default: 256.",
    )
    parser.add_json_flag()
    arguments = parser.parse(argv)
    config = settings_from(arguments)
    if not 1 <= arguments.prompt_tokens <= MAX_PROMPT_TOKENS:
        raise UserError(f"prompt_tokens must be from 1 to {MAX_PROMPT_TOKENS:,}.")
    print("Loading the model, and running it with the engine and without.", file=sys.stderr)

    from longstraw.evaluate.verify import verify
    from longstraw.models.devices import explaining_memory

    with explaining_memory("Lower prompt_tokens, or set quantization to nf4."):
        verification = verify(config, arguments.prompt_tokens)
    if arguments.json:
        print(json.dumps(_as_dict(verification)))
    else:
        print(printable(_as_text(verification)))
    return 0 if verification.passed else 1


def _as_dict(verification: "Verification") -> dict[str, Any]:
    """Return the result for `--json`. The errors of the configured `gradient` are repeated at the top level."""
    config = verification.config
    errors = {}
    for name in ("exact", "detached", "sampled", "stock"):
        difference = getattr(verification, name)
        if difference:
            errors[name] = {key: _finite_or_none(value) for key, value in asdict(difference).items()}
    return {
        **errors[config.gradient],
        "passed": verification.passed,
        "tolerance": _finite_or_none(verification.tolerance),
        **errors,
        "model_name": config.model_name,
        "dtype": config.dtype,
        "gradient": config.gradient,
        "chunk_size": config.chunk_size,
        "layers": verification.layers,
        "prompt_tokens": verification.prompt_tokens,
        "index_topk": verification.index_topk,
        "attempt": verification.attempt,
    }


def _finite_or_none(value: float) -> float | None:
    """Replace NaN and infinity, which JSON cannot hold."""
    return value if math.isfinite(value) else None


def _as_text(verification: "Verification") -> str:
    config = verification.config
    model = f"{config.model_name} in {config.dtype} on {config.device}; layers: {verification.layers}"
    prompt = f"{verification.prompt_tokens:,} tokens of {verification.text}, in chunks of {config.chunk_size}"
    if verification.index_topk:
        prompt += f", with index_topk lowered to {verification.index_topk}"
    return "\n".join([model, prompt, "", *_error_table(verification), "", _verdict(verification)])


def _error_table(verification: "Verification") -> list[str]:
    differences = {
        "exact": verification.exact,
        "detached": verification.detached,
        "sampled, one draw": verification.sampled,
        f"stock {verification.config.dtype}": verification.stock,
    }
    lines = [f"{'Against stock float32':<23}gradient error    cosine  log-probability error"]
    for name, row in differences.items():
        if row:
            lines.append(f"{name:<23}{row.relative_error:>14.2e}{row.cosine:>10.6f}{row.logprob_error:>23.2e}")
    return lines


def _verdict(verification: "Verification") -> str:
    outcome = "PASS: exact is within" if verification.passed else "FAIL: exact is not within"
    basis = "twice the stock model's own error" if verification.stock else "the limit for this model in float32"
    verdict = f"{outcome} {verification.tolerance:.2e}, {basis}."
    if verification.attempt > 1:
        verdict += f" This is text number {verification.attempt}: the earlier ones failed."
    return verdict
