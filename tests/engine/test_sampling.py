from contextlib import ExitStack

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import longstraw
from longstraw.engine.decode.responses import Start
from longstraw.engine.decode.sample import sample
from longstraw.engine.decode.sampling import Noise, Sampling, noise_key
from longstraw.engine.span import no_progress
from longstraw.models.support import FAMILIES
from longstraw.specs.tiles import DECODE_BLOCK
from tests.tiny import EOS, NEWEST_KINDS, VOCAB, random_ids, stock_logprobs, tiny_model, tiny_tokenizer

PROMPT = random_ids(37)


def drawn(sampling, logits, keys_and_positions):
    noise = Noise(len(logits), logits.device)
    noise.prepare(keys_and_positions)
    return sampling.draw(logits, noise, torch.tensor(keys_and_positions)[:, 1])[0]


def sampled(model, *arguments, **options):
    with longstraw.read(model, PROMPT, 8, page_size=16) as prompt:
        return [response.tolist() for response in prompt.sample(*arguments, **options)]


@pytest.mark.default_cases(
    "llama-1",
    "qwen3_5_text-2",
    "deepseek_v3-37",
    "gemma2-37",
    "glm_moe_dsa-37",
    "gpt2-2",
    "gpt_oss-37",
    "granite-1",
    "mistral-37",
    "qwen3-37",
    "qwen3_5_moe_text-37",
    "smollm3-37",
    *(f"{family}-37" for family in NEWEST_KINDS),
)
@pytest.mark.parametrize("length", [1, 2, 37])
@pytest.mark.parametrize("family", FAMILIES)
def test_greedy_equals_stock_generate(family, length, monkeypatch):
    monkeypatch.setitem(DECODE_BLOCK, False, 8)
    model, ids = tiny_model(family, lora=True), PROMPT[:length]
    wanted = model.generate(input_ids=ids[None], max_new_tokens=20, do_sample=False)[0, length:]
    with longstraw.read(model, ids, 8, page_size=16) as prompt:
        assert [response.tolist() for response in prompt.sample(2, 20, temperature=0)] == [wanted.tolist()] * 2


@pytest.mark.parametrize(
    ("options", "warpers"),
    [
        ({}, []),
        ({"temperature": 0.5}, [TemperatureLogitsWarper(0.5)]),
        ({"top_k": 3}, [TopKLogitsWarper(3)]),
        ({"top_p": 0.7}, [TopPLogitsWarper(0.7)]),
        ({"min_p": 0.3}, [MinPLogitsWarper(0.3)]),
        (
            {"temperature": 2.0, "top_k": 6, "top_p": 0.8, "min_p": 0.1},
            [TemperatureLogitsWarper(2.0), TopKLogitsWarper(6), TopPLogitsWarper(0.8), MinPLogitsWarper(0.1)],
        ),
    ],
)
def test_draws_follow_the_distribution_of_stock_generate(options, warpers):
    logits = wanted = torch.tensor([[0.3, 2.0, -1.0, 1.5, 0.0, 1.0, -3.0, 0.6]])
    for warper in warpers:
        wanted = warper(None, wanted)
    wanted = wanted.softmax(-1)[0]
    draws = 10_000
    tokens = drawn(Sampling(1, **options), logits.expand(draws, -1), [(key, 0) for key in range(draws)])
    shares = tokens.bincount(minlength=8) / draws
    assert ((shares - wanted).abs() <= 4 * (wanted * (1 - wanted) / draws).sqrt()).all()


def test_noise_differs_from_one_position_to_the_next():
    tokens = drawn(Sampling(50), torch.zeros(50, VOCAB), [(7, position) for position in range(50)])
    assert len(set(tokens.tolist())) > 40


def test_the_noise_is_that_of_the_first_release():
    uniform = torch.empty(VOCAB).uniform_(generator=torch.Generator().manual_seed(noise_key(7, 3)))
    assert drawn(Sampling(9), torch.zeros(1, VOCAB), [(7, 3)]).item() == uniform.argmax()


def test_a_response_does_not_depend_on_its_batch_and_has_the_models_logprobs():
    model = tiny_model()
    sampling = Sampling(12, temperature=0.8, end_tokens=tuple(range(30)))
    with longstraw.read(model, PROMPT, 8) as prompt:
        starts = [Start(prompt._span, int(PROMPT[-1]), key) for key in range(8)]
        together, alone = (sample(starts, sampling, batch_size, no_progress) for batch_size in (8, 1))
    assert [r.ids for r in together] == [r.ids for r in alone]
    assert len({len(r.ids) for r in together}) > 2  # rows left the batch at different times
    for response in together:
        wanted = stock_logprobs(model, PROMPT, torch.tensor(response.ids), temperature=0.8)
        assert response.logprobs == pytest.approx(wanted.tolist(), abs=1e-4)
        assert response.truncated == (response.ids[-1] >= 30)


def test_the_repetition_penalty_is_that_of_stock_generate_as_rows_come_and_go():
    model, ends = tiny_model(), list(range(25))
    sampling = Sampling(14, temperature=0, end_tokens=tuple(ends), repetition_penalty=3)
    prompts = [torch.cat([PROMPT, random_ids(3, seed)]) for seed in range(6)]
    with longstraw.read(model, PROMPT, 8) as document, ExitStack() as stack:
        spans = [stack.enter_context(document.read(ids[-3:]))._span for ids in prompts]
        starts = [Start(span, int(ids[-1]), 0) for span, ids in zip(spans, prompts, strict=True)]
        found = [response.ids for response in sample(starts, sampling, 3, no_progress)]

    def stock(penalty):
        options = {"max_new_tokens": 14, "do_sample": False, "eos_token_id": ends, "repetition_penalty": penalty}
        return [model.generate(input_ids=ids[None], **options)[0, len(ids) :].tolist() for ids in prompts]

    assert found == stock(3.0) != stock(1.0) and len(set(map(len, found))) > 1


def test_the_seed_decides_the_draws():
    model = tiny_model()
    assert sampled(model, 3, 6, seed=1) == sampled(model, 3, 6, seed=1) != sampled(model, 3, 6, seed=2)
    torch.manual_seed(5)
    first, second = sampled(model, 3, 6), sampled(model, 3, 6)
    torch.manual_seed(5)
    assert sampled(model, 3, 6) == first != second


def test_any_listed_end_token_and_the_tokenizers_ends_a_response_and_is_kept():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    model.generation_config.eos_token_id = None
    free = sampled(model, 3, 10, seed=0)
    model.generation_config.eos_token_id = [free[0][2], free[1][1]]
    tokenizer.eos_token = tokenizer.convert_ids_to_tokens(free[2][6])
    assert sampled(model, 3, 10, seed=0, tokenizer=tokenizer) == [free[0][:3], free[1][:2], free[2][:7]]


def test_no_response_ends_before_the_minimum():
    model = tiny_model()
    model.generation_config.eos_token_id = list(range(EOS, 200))
    assert min(map(len, sampled(model, 8, 9, seed=0))) == 1
    assert min(map(len, sampled(model, 8, 9, seed=0, min_new_tokens=5))) == 6


@pytest.mark.parametrize(
    ("text", "stops", "minimum", "kept"),
    [
        ("one</a>two", ["</a>"], 0, "one</a>"),
        ("caf\u00e9 au lait", ["\u00e9 a", "lait"], 0, "caf\u00e9 a"),
        ("a.bcd.e", ["."], 3, "a.bcd."),
        ("nothing", ["x"], 0, "nothing"),
    ],
)
def test_a_stop_string_ends_a_response_at_the_token_that_completes_it(text, stops, minimum, kept):
    tokenizer = tiny_tokenizer()
    sampling = Sampling(99, minimum, stop_strings=tuple(stops), tokenizer=tokenizer)
    ids = tokenizer(text, add_special_tokens=False).input_ids
    length = next((n for n in range(1, len(ids)) if sampling.ends(ids[:n])), len(ids))
    assert tokenizer.decode(ids[:length]) == kept


def test_sample_takes_stop_strings():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    (free,) = sampled(model, 1, 30, seed=0)
    place = next(i for i, token in enumerate(free) if i > 3 and tokenizer.decode(token).isalpha())
    stop = tokenizer.decode(free[place])
    assert sampled(model, 1, 30, seed=0, stop_strings=stop, tokenizer=tokenizer) == [
        free[: free.index(free[place]) + 1]
    ]


def test_logits_that_are_not_finite_stop_sampling():
    model = tiny_model()
    sampled(model, 2, 3)  # the check on attaching would find it first
    model.lm_head.weight.data[5] = torch.nan
    with pytest.raises(longstraw.UserError, match="not finite"):
        sampled(model, 2, 3)


@pytest.mark.parametrize("batch_size", [1, 3])
def test_waves_draw_the_same_responses(batch_size):
    model, rows = tiny_model("qwen3_5_text"), []
    with longstraw.read(model, random_ids(30), 8) as prompt:
        wanted = prompt.sample(7, 6, seed=1)
        found = prompt.sample(7, 6, seed=1, batch_size=batch_size, progress=rows.append)
    assert [ids.tolist() for ids in found] == [ids.tolist() for ids in wanted]
    assert max(rows) == batch_size
