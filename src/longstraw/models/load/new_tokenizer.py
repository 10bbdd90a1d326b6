"""Training a tokenizer, for a model that starts from random weights."""

from collections.abc import Iterable
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import PreTrainedTokenizerFast

from longstraw.errors import UserError

_PAD, _START, _END = "<|endoftext|>", "<|im_start|>", "<|im_end|>"
_CHAT_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content or '' }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def train_tokenizer(texts: Iterable[str], size: int, folder: Path) -> None:
    """Train a byte-level BPE tokenizer of at most `size` tokens, and save it in `folder`.

    Each digit is a token of its own. It gets a chat template, for later stages of training.
    """
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    specials = [_PAD, _START, _END]
    least = len(alphabet) + len(specials)
    if size < least:
        raise UserError(f"vocab_size is {size}, and a new tokenizer needs {least}. Raise it in config_overrides.")
    core = Tokenizer(models.BPE())
    splitters = [pre_tokenizers.Digits(individual_digits=True), pre_tokenizers.ByteLevel(add_prefix_space=False)]
    core.pre_tokenizer = pre_tokenizers.Sequence(splitters)
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=size, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    core.train_from_iterator((line for text in texts for line in text.splitlines(keepends=True)), trainer)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=_END, pad_token=_PAD, chat_template=_CHAT_TEMPLATE
    )
    tokenizer.save_pretrained(folder)
