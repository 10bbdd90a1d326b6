"""`generate`: one answer to one prompt, of any length that training takes."""

import os
from typing import Any

from longstraw.data.examples import Examples
from longstraw.data.rows import Rows
from longstraw.errors import UserError
from longstraw.evaluate.frozen import load_frozen
from longstraw.evaluate.generator import Generator
from longstraw.evaluate.target import SAMPLING, Target
from longstraw.models.load.source import find_source
from longstraw.monitor.terminal import Terminal
from longstraw.objectives.model_specs.base import Workload
from longstraw.objectives.model_specs.causal import CausalLMSpec


def generate(
    run_or_model: str | os.PathLike[str], prompt: str, checkpoint: str | int | None = None, **settings: Any
) -> str:
    """Return the model's answer to `prompt`. It is greedy, unless a temperature above 0 or a filter is given.

    The prompt is sent as a user's message if the tokenizer has a chat template and `use_chat_template` is true.
    """
    greedy = not SAMPLING & settings.keys()
    if str(settings.get("temperature")) in ("0", "0.0"):  # which training refuses
        del settings["temperature"]
        greedy = True
    config = Target.find(run_or_model, checkpoint, settings).only().config
    if not config.objective_spec.model.uses_engine:
        raise UserError(f"generate needs a causal LM. To see what {config.objective} makes, train with sample_prompts.")
    if not config.objective_spec.samples_responses:  # its max_completion_length has never had to fit beside a prompt
        length = config.max_completion_length
        if config.max_context_length:
            length = min(length, config.max_context_length // 2)
        config = config.updated({"max_completion_length": length, **settings})
    config = config.for_answering()
    source = find_source(config, None)
    terminal = Terminal()
    config = source.settled(config).updated({"eval_responses": 1, "bad_rows": "error"})
    if "max_completion_length" not in config.model_fields_set:  # the default must leave a small model room for a prompt
        config.max_completion_length = min(config.max_completion_length, source.context_length // 2)
    source.prompt_limit(config)  # raises if the response would leave no room for a prompt

    tokenizer = source.load_tokenizer(config)
    is_chat = config.use_chat_template and tokenizer.chat_template
    rows = Rows([{"prompt": [{"role": "user", "content": prompt}] if is_chat else prompt}], "The prompt")
    examples = Examples(rows, tokenizer, config, lambda done: None)
    examples.require_room()
    if examples.overlong:
        terminal.warn("The prompt is too long, and is cut in the middle.")

    context, guard = load_frozen(
        config, CausalLMSpec(source), tokenizer, Workload(examples.longest, trains=False), terminal
    )
    (response,) = next(Generator(context, guard).answers(examples, 1, greedy))[0].responses
    if response.truncated:
        terminal.warn(f"The answer is cut off at max_completion_length, {config.max_completion_length:,} tokens.")
    return tokenizer.decode(response.ids, skip_special_tokens=True)
