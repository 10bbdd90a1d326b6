"""Tries every causal LM family in transformers, built small. Each must be exact or be refused.

The comparison is apart from the check that the engine makes on attaching: it has other lengths, and takes the
gradient of every weight.
"""

import argparse
import re
import resource
import sys
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers import CONFIG_MAPPING
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import longstraw
from benchmarks.harness.small_configs import VOCABULARY, default_config, small_settings
from longstraw.models.code import family_namespaces
from longstraw.models.layers.find import text_decoder
from longstraw.models.load.loading import auto_class
from longstraw.models.refusal import PREFIX
from longstraw.models.stock import as_reference
from longstraw.models.support import FAMILIES
from longstraw.models.targets import add_lora
from longstraw.specs.sizes import TOKENS_WORTH_A_COPY

MOST_WEIGHTS = 60_000_000
WORKERS, MOST_BYTES = 2, 10 * 2**30  # for each
PROMPT_TOKENS, RESPONSE_TOKENS, CHUNK_SIZE = 70, 6, 13
TOLERANCE = 1e-4
FAULTS = ("wrong", "crashed", "incomplete")
IMAGE_TEXT_ONLY = ("glm5_next", "kimi_k25", "mistral3", "qwen3_vl")  # these have no causal class
# A family's small model must hold each of its classes with such a name, though its default config may leave one out.
SPECIAL_LAYER = re.compile("(Indexer|ShortConv|Mixer|MambaLayer|DeltaNet|DeltaAttention|NGramEmbedding|Compressor)$")
BY_PUBLIC_NAME = {
    "Qwen4": ("qwen4", "qwen4_moe", "qwen4_exp"),
    "Qwen3.5, Qwen3.6": ("qwen3_5", "qwen3_5_moe"),
    "Qwen3-Next": ("qwen3_next",),
    "Qwen3, Qwen2.5": ("qwen3", "qwen3_moe", "qwen2"),
    "DeepSeek-V4": ("deepseek_v4",),
    "DeepSeek-V3.2": ("deepseek_v32",),
    "DeepSeek-V3, DeepSeek-R1": ("deepseek_v3",),
    "GLM-5-Next": ("glm5_next",),
    "GLM-5, GLM-5.2": ("glm_moe_dsa",),
    "GLM-4.5": ("glm4_moe",),
    "Kimi Linear": ("kimi_linear",),
    "Kimi K2.5": ("kimi_k25",),
    "Nemotron-H, Nemotron 3": ("nemotron_h",),
    "Granite 4": ("granitemoehybrid",),
    "Falcon-H1": ("falcon_h1",),
    "LFM2": ("lfm2", "lfm2_moe"),
    "Llama 4": ("llama4", "llama4_text"),
    "Llama 3": ("llama",),
    "Gemma 3, Gemma 4": ("gemma3", "gemma4"),
    "gpt-oss": ("gpt_oss",),
    "Mistral 7B": ("mistral",),
    "Phi-3, Phi-4": ("phi3",),
    "MiniMax-M2": ("minimax_m2",),
    "MiniMax-M3": ("minimax_m3_vl_text",),
    "Jamba": ("jamba",),
}


def build(family: str) -> Any:
    """A small random model whose stock forward runs, or else the last error."""
    failure: Exception = LookupError()
    for settings in small_settings(family):
        try:
            config = CONFIG_MAPPING[family].from_dict(settings)
            with torch.device("meta"):
                if auto_class(config).from_config(config).num_parameters() > MOST_WEIGHTS:
                    raise MemoryError("it stays large")
            torch.manual_seed(0)
            model = auto_class(config).from_config(config, dtype=torch.float32, attn_implementation="eager").eval()
            perturb(model)
            calm(model)
            return model
        except Exception as error:
            failure = error
    raise failure


@torch.no_grad()
def perturb(model: Any, scale: float = 0.05) -> None:
    """Sharpen attention, wake up parts that start at zero, and make recurrent state last."""
    for name, weight in model.named_parameters():
        if weight.requires_grad:
            weight.add_(scale * torch.randn_like(weight))
            if name.endswith("A_log"):
                weight.uniform_(0.005, 0.05).log_()


def calm(model: Any) -> None:
    """With random weights some families are chaotic. Shrink them until the last bit of one no longer matters."""
    ids = draw_ids(0)
    for _ in range(5):
        before = stock_gradient(model, ids)
        with torch.no_grad():
            for weight in model.parameters():
                weight.mul_(1 + torch.randint_like(weight, -1, 2) * torch.finfo(weight.dtype).eps)
        if relative_error(stock_gradient(model, ids), before) < TOLERANCE / 5:
            return
        with torch.no_grad():
            for weight in model.parameters():
                weight.mul_(0.5)


def draw_ids(seed: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(3, VOCABULARY, (PROMPT_TOKENS + RESPONSE_TOKENS,), generator=generator)


def take_gradient(model: Any) -> torch.Tensor:
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    flat = torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in trained])
    model.zero_grad()
    return flat.double()


def relative_error(found: torch.Tensor, wanted: torch.Tensor) -> float:
    return ((found - wanted).norm() / wanted.norm()).item()


def stock_logits(model: Any, ids: torch.Tensor) -> torch.Tensor:
    with as_reference(model):
        return model(input_ids=ids[None, :-1], use_cache=False).logits[0, PROMPT_TOKENS - 1 :]


def stock_gradient(model: Any, ids: torch.Tensor) -> torch.Tensor:
    stock_logits(model, ids).log_softmax(-1)[range(RESPONSE_TOKENS), ids[PROMPT_TOKENS:]].sum().backward()
    return take_gradient(model)


def is_exact(model: Any, ids: torch.Tensor) -> bool:
    """Compare with the stock model, with a plain sweep and with a lean one."""
    wanted = stock_gradient(model, ids)
    for is_lean in (False, True):
        options = {"page_size": 2 * CHUNK_SIZE, "recompute_layers": is_lean, "keep_attention": is_lean}
        with longstraw.read(model, ids[:PROMPT_TOKENS], CHUNK_SIZE, **options) as prompt:
            # From so many tokens on, sampling packs the weights.
            greedy, _ = prompt.sample(2, TOKENS_WORTH_A_COPY if is_lean else RESPONSE_TOKENS, temperature=0)
            prompt.logprobs(ids[PROMPT_TOKENS:]).sum().backward()
            prompt.backward()
        greedy = greedy[:RESPONSE_TOKENS]
        draws_alike = stock_logits(model, torch.cat([ids[:PROMPT_TOKENS], greedy])).argmax(-1).equal(greedy)
        if not (relative_error(take_gradient(model), wanted) < TOLERANCE and draws_alike):
            return False
    return True


def try_family(family: str) -> tuple[str, str]:
    """The verdict, and the model's layers or the cause."""
    try:
        model = build(family)
    except Exception as error:
        return _from_default_config(family, error)
    try:
        plan = longstraw.layer_plan(model)
        for trained in ("all weights", "LoRA"):
            if trained == "LoRA":
                model = add_lora(model, 4, 8, on_experts=False, target_modules=["all-linear"])
                perturb(model, 0.01)
                calm(model)
            # Rounding can tip a near tie between experts on one text.
            if not (is_exact(model, draw_ids(1)) or is_exact(model, draw_ids(2))):
                return "wrong", f"with {trained}"
    except longstraw.UnsupportedModelError as refusal:
        return "refused", _cause(refusal)
    except Exception as error:
        return "crashed", repr(error)
    if absent := absent_layers(model):
        return "incomplete", f"its small model has no {', '.join(absent)}"
    return "exact", ", ".join(sorted(plan.counts))


def absent_layers(model: Any) -> list[str]:
    decoder = text_decoder(model.get_base_model())
    defined = {name for namespace in family_namespaces(decoder) for name in namespace if SPECIAL_LAYER.search(name)}
    return sorted(defined - {type(module).__name__ for module in model.modules()})


def _prepare_worker() -> None:
    torch.set_num_threads(1)
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))  # a buffer may stay at its full size
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)


def _from_default_config(family: str, failure: Exception) -> tuple[str, str]:
    """A family that cannot be built small may yet be refused from its full-size layers."""
    try:
        default = default_config(family)
        default.is_decoder = True
        longstraw.layer_plan(default)
    except longstraw.UnsupportedModelError as refusal:
        if " fails with " not in str(refusal):
            return "refused", _cause(refusal)
    except Exception:  # it has no default config
        pass
    return "not built", repr(failure)


def _cause(refusal: Exception) -> str:
    return str(refusal).removeprefix(PREFIX).removesuffix(".")


def _without_names(detail: str) -> str:
    """A cause without its figure or class name, so that families share a row."""
    cause = re.split(": read in chunks| with \\w+Error", detail)[0]
    return re.sub(r"^[A-Z]\w+ (is a|selects)", r"one of its layers \1", cause)


def _in_words(verdict: str, detail: str) -> str:
    return f"Refused: {_without_names(detail)}" if verdict == "refused" else verdict.capitalize()


def page(results: dict[str, tuple[str, str]]) -> str:
    groups: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for family, (verdict, detail) in results.items():
        name = f"**{family}**" if family in FAMILIES else family
        groups[verdict]["" if verdict == "not built" else _without_names(detail)].append(name)

    def table(verdict: str, heading: str) -> str:
        rows = sorted(groups[verdict].items(), key=lambda row: (-len(row[1]), row[0]))
        lines = [f"| {detail[0].upper()}{detail[1:]} | {', '.join(names)} |" for detail, names in rows]
        return "\n".join([f"| {heading} | Families |", "|---|---|", *lines])

    popular = ["| Models | Families | Verdict |", "|---|---|---|"]
    for name, families in BY_PUBLIC_NAME.items():
        verdicts = dict.fromkeys(_in_words(*results[family]) for family in families)
        popular.append(f"| {name} | {', '.join(families)} | {'; '.join(verdicts)} |")
    by_public_name = "\n".join(popular)

    count = {verdict: sum(map(len, groups[verdict].values())) for verdict in ("exact", "refused", "not built")}
    return f"""# Families

{by_public_name}

Below is every causal LM family in transformers {transformers.__version__}, with a few that also take images.
`python -m benchmarks.families --write docs/reference/families.md` writes this page, and fails if any family is wrong
or crashes.

A family is tried small, with random weights, and not with its published ones. Its config is the default one, shrunk,
and given the indexers, convolutions and recurrent layers that the default leaves out. A checkpoint with other settings
may fare otherwise, so each model is [checked again when it attaches](models.md#the-check-on-attaching).

## Exact: {count["exact"]}

With all weights and with LoRA, the gradient is within {TOLERANCE:.0e} of plain autograd in fp32, and greedy sampling
follows the stock model. Families in bold are in the test suite too.

{table("exact", "Layers")}

## Refused: {count["refused"]}

{table("refused", "Cause")}

## Not built: {count["not built"]}

The script finds no small config with which transformers' own model runs: {", ".join(groups["not built"][""])}.
Where the family has a text decoder, that is listed above with the ending `_text`.
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", default=sorted([*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *IMAGE_TEXT_ONLY]))
    parser.add_argument("--write", type=Path, help="Write the results here, as a page of the docs.")
    arguments = parser.parse_args()

    results = {}
    with ProcessPoolExecutor(WORKERS, get_context("spawn"), _prepare_worker) as pool:
        for family, (verdict, detail) in zip(arguments.families, pool.map(try_family, arguments.families), strict=True):
            results[family] = verdict, detail
            print(f"{family}: {verdict}: {detail[:200]}", flush=True)
    if faulty := [family for family, (verdict, _) in results.items() if verdict in FAULTS]:
        sys.exit(f"Wrong, crashed or incomplete: {', '.join(faulty)}.")
    if arguments.write:
        arguments.write.write_text(page(results), encoding="utf-8")


if __name__ == "__main__":
    main()
