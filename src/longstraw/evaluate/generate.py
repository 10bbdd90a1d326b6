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
from longstraw.objectives.model_specs import Causal


def generate(
    run_or_model: str | os.PathLike[str], prompt: str, checkpoint: str | int | None = None, **settings: Any
) -> str:
    """The prompt is a user's message, if the tokenizer has a chat template and `use_chat_template` is true.

    The answer is greedy, unless a temperature above 0 or a filter is given.
    """
    is_zero = str(settings.get("temperature")) in ("0", "0.0")
    settings = {name: value for name, value in settings.items() if not (is_zero and name == "temperature")}
    config = Target.find(run_or_model, None if checkpoint is None else str(checkpoint), settings).only().config
    if not config.is_causal:
        raise UserError(f"generate needs a causal LM. To see what {config.objective} makes, train with sample_prompts.")
    if config.is_supervised:  # that length was for samples, and has never had to fit beside a prompt
        room = {"max_completion_length": min(config.max_completion_length, (config.max_context_length or 2**30) // 2)}
        config = config.updated({**room, **settings, "objective": "grpo"})
    source, terminal = find_source(config, None), Terminal()
    config = source.settled(config).updated({"eval_responses": 1, "bad_rows": "error"})
    if "max_completion_length" not in config.model_fields_set:  # the default must leave a small model room for a prompt
        config.max_completion_length = min(config.max_completion_length, source.context_length // 2)
    source.prompt_limit(config)
    tokenizer = source.load_tokenizer(config)
    is_chat = config.use_chat_template and tokenizer.chat_template
    rows = Rows([{"prompt": [{"role": "user", "content": prompt}] if is_chat else prompt}], "The prompt")
    examples = Examples(rows, tokenizer, config, lambda done: None)
    examples.require_room()
    if examples.overlong:
        terminal.warn("The prompt is too long, and is cut in the middle.")
    generator = Generator(*load_frozen(config, Causal(source), tokenizer, examples.longest, terminal))
    (response,) = next(generator.answers(examples, 1, greedy=is_zero or not SAMPLING & settings.keys())).responses
    if response.truncated:
        terminal.warn(f"The answer is cut off at max_completion_length, {config.max_completion_length:,} tokens.")
    return tokenizer.decode(response.ids, skip_special_tokens=True)
