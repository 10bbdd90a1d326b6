import random
from pydoc_data.topics import topics

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from longstraw.data import tokens
from tests.tiny import SMOL

ENGLISH = topics["specialnames"]
AWKWARD = [
    " ",
    "\n",
    "7",
    "=",
    "ab",
    "e\u0301",
    "\u6f22\u5b57",
    "\U0001f468\u200d\U0001f527",
    "<|im_end|>",
    "</s>",
    " \n",
]


def trained(model, trainer, **parts):
    core = Tokenizer(model)
    core.pre_tokenizer = parts.get("pre_tokenizer", pre_tokenizers.Metaspace())
    core.train_from_iterator([ENGLISH[:20000], *(piece * 40 for piece in AWKWARD)], trainer)
    core.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    for name, part in parts.items():
        setattr(core, name, part)
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


@pytest.fixture(scope="module", params=["byte-level", "digits in threes", "no splitting", "unigram"])
def tokenizer(request):
    options = {"vocab_size": 600, "special_tokens": ["<s>", "</s>", "<unk>"], "show_progress": False}
    if request.param == "byte-level":
        return AutoTokenizer.from_pretrained(SMOL)
    if request.param == "unigram":
        return trained(models.Unigram(), trainers.UnigramTrainer(unk_token="<unk>", **options))
    if request.param == "no splitting":
        joined = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        return trained(models.BPE(unk_token="<unk>"), trainers.BpeTrainer(**options), pre_tokenizer=joined)
    split = pre_tokenizers.Split(Regex(r"\d{1,3}| ?\p{L}+|\s*\n+|\s+(?!\S)|\s+|."), "isolated")
    parts = {"pre_tokenizer": split, "normalizer": normalizers.NFC()}
    return trained(models.BPE(unk_token="<unk>"), trainers.BpeTrainer(**options), **parts)


@settings(max_examples=25)
@given(seed=st.integers(0, 999), piece=st.integers(300, 4000), special=st.booleans())
def test_pieces_give_the_ids_of_one_call(tokenizer, seed, piece, special):
    draw = random.Random(seed)
    parts = (
        draw.choice(AWKWARD) * draw.choice([1, 5, 701, 2003]) + ENGLISH[draw.randrange(9000) :][: draw.randrange(3000)]
        for _ in range(8)
    )
    text = "".join(parts)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tokens, "PIECE_CHARACTERS", piece)
        found = tokens.tokenize(tokenizer, text, special)
    assert found.tolist() == tokenizer(text, add_special_tokens=special, verbose=False).input_ids


def test_no_call_sees_much_more_than_a_piece_and_counting_stops_at_the_limit(monkeypatch):
    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    encode, lengths = tokens._encode, []
    monkeypatch.setattr(tokens, "PIECE_CHARACTERS", 4000)
    monkeypatch.setattr(
        tokens, "_encode", lambda t, text, *rest, **named: lengths.append(len(text)) or encode(t, text, *rest, **named)
    )
    assert len(tokens.tokenize(tokenizer, ENGLISH * 100, True, most=10_000)) > 10_000
    assert max(lengths) < 8000 and sum(lengths) < 100_000
