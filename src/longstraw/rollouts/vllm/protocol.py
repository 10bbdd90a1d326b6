"""What is sent to vLLM's `/v1/completions`, and reading its reply. Token ids go in and come out."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, StrictInt, ValidationError

from longstraw.data.tokens import Ids
from longstraw.data.trajectory import Trajectory
from longstraw.engine.decode.sampling import Sampling

_SEEDS = 2**62  # vLLM adds each response's index to the seed, which must stay a 64-bit integer


class FaultyReply(Exception):
    """A server's reply is not what was asked for. The message completes "its reply ..."."""


@dataclass(frozen=True)
class Completion:
    """A request for `count` responses to one prompt."""

    prompt: Ids
    count: int
    seed: int
    sampling: Sampling

    def body(self, model: str) -> dict[str, Any]:
        """Return the request. It has every field for which the model's generation config could supply a value."""
        sampling = self.sampling
        return {
            "model": model,
            "prompt": self.prompt.tolist(),
            "n": self.count,
            "seed": self.seed % _SEEDS,
            "max_tokens": sampling.max_new_tokens,
            "min_tokens": sampling.min_new_tokens,
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "top_k": sampling.top_k,
            "min_p": sampling.min_p or 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            "watermarking": False,
            "stop": list(sampling.stop_strings),
            "stop_token_ids": list(sampling.end_tokens),
            "skip_special_tokens": False,  # a stop string may hold one
            "logprobs": 0,
            "return_token_ids": True,
        }

    def read(self, reply: Any, model: str, vocabulary: int) -> list[Trajectory]:
        """Return the responses in a reply to this request, or raise `FaultyReply`."""
        try:
            parsed = _Reply.model_validate(reply)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            where = ".".join(map(str, first["loc"]))
            raise FaultyReply(f"has no usable {where} ({first['msg']})" if where else "is no JSON object") from None
        if parsed.model not in (None, model):
            raise FaultyReply(f"is from another model than {model}")
        if len(parsed.choices) != self.count:
            raise FaultyReply(f"has {len(parsed.choices):,} responses in place of {self.count:,}")
        if [choice.index for choice in parsed.choices] != list(range(self.count)):
            raise FaultyReply("has its responses out of order")
        prompt = self.prompt.tolist()
        if any(choice.prompt_token_ids not in (None, prompt) for choice in parsed.choices):
            raise FaultyReply("is to another prompt than the one that was sent")
        return [self._trajectory(choice, vocabulary) for choice in parsed.choices]

    def _trajectory(self, choice: "_Choice", vocabulary: int) -> Trajectory:
        ids, logprobs, sampling = choice.token_ids, choice.logprobs.token_logprobs, self.sampling
        if len(logprobs) != len(ids):
            raise FaultyReply(f"has {len(logprobs):,} log-probabilities for {len(ids):,} tokens")
        if max(ids) >= vocabulary:
            raise FaultyReply(f"has the token id {max(ids):,}, and the model has {vocabulary:,} tokens")
        if len(ids) > sampling.max_new_tokens:
            raise FaultyReply(f"has a response of {len(ids):,} tokens, past the limit of {sampling.max_new_tokens:,}")
        if choice.finish_reason == "length":
            is_whole = len(ids) == sampling.max_new_tokens
        else:
            has_ended = choice.stop_reason in (ids[-1], *sampling.stop_strings) or sampling.ends(ids)
            is_whole = has_ended or len(ids) == sampling.max_new_tokens
        if not is_whole:
            raise FaultyReply(f"has a response that breaks off after {len(ids):,} tokens")
        return Trajectory(ids, logprobs, truncated=choice.finish_reason == "length")


class _Logprobs(BaseModel):
    token_logprobs: list[Annotated[float, Field(le=1e-3, allow_inf_nan=False)]]


class _Choice(BaseModel):
    index: StrictInt
    token_ids: Annotated[list[Annotated[StrictInt, Field(ge=0)]], Field(min_length=1)]
    logprobs: _Logprobs
    finish_reason: Literal["stop", "length"]  # vLLM also has "abort"
    stop_reason: int | str | None = None
    prompt_token_ids: list[int] | None = None


class _Reply(BaseModel):
    model: str | None = None
    choices: list[_Choice]
