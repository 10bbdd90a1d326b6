"""A request for completions as jobs for the scheduler, and their responses as a reply."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from typing import Annotated, Any

import numpy as np
from pydantic import BaseModel, Field

from longstraw.agents.endpoint.protocol import ChatRequest, Choice, CompletionRequest, Refusal, Reply, TokenId
from longstraw.agents.endpoint.texts import ChatPrompt, before_stop, continuation, token_texts
from longstraw.context import RunContext
from longstraw.data.conversation.live import LiveChat
from longstraw.data.tables.table import BadRow
from longstraw.data.tokens import Ids, has_bos
from longstraw.engine.decode.sampling import LogprobsMode, Sampling, noise_key
from longstraw.engine.episodes.sampler import Call
from longstraw.errors import UserError
from longstraw.serve.scheduler import Job, Mode
from longstraw.serve.weights import Adapter

_MOST_RESPONSES = 16_384  # to one request
_COMPLETION_TOKENS = 16  # OpenAI's default for max_tokens
_COLDEST = 1e-5  # a lower temperature is greedy, as in vLLM
# vLLM's options that this server lacks, each with the value that asks for nothing. An empty value does too.
_UNSUPPORTED: dict[str, Any] = {"best_of": 1}
_UNSUPPORTED |= dict.fromkeys(
    """
    frequency_penalty presence_penalty logit_bias allowed_token_ids bad_words use_beam_search truncate_prompt_tokens
    include_stop_str_in_output chat_template prompt_embeds suffix top_logprobs logprob_token_ids response_format
    """.split()
)


class _SamplingFields(BaseModel):
    """Those that a request leaves out are as in the server's settings."""

    model: str | None = None
    n: Annotated[int, Field(ge=1, le=_MOST_RESPONSES)] | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1)] | None = None
    repetition_penalty: Annotated[float, Field(gt=0, allow_inf_nan=False)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    min_tokens: Annotated[int, Field(ge=0)] | None = None
    seed: int | None = None
    stop_token_ids: Annotated[list[TokenId], Field(max_length=1024)] | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    prompt_logprobs: None = None


class ServedChat(_SamplingFields, ChatRequest):
    pass


class ServedCompletion(_SamplingFields, CompletionRequest):
    prompt: str | list[TokenId] | list[str] | list[list[TokenId]]


@dataclass(frozen=True)
class Pending:
    jobs: list[Job]
    reply: Callable[[], Reply]  # call it once their futures are all done


class Completions:
    """Any thread may use it. A faulty request raises `Refusal`."""

    def __init__(self, context: RunContext, logprobs_mode: LogprobsMode) -> None:
        model: Any = context.model
        self.max_model_len = context.config.max_context_length or 0
        self._tokenizer = context.tokenizer
        self._chat = LiveChat(context.tokenizer, context.config)
        self._usual = replace(context.sampling(), logprobs_mode=logprobs_mode, min_new_tokens=0, max_new_tokens=1)
        self._vocabulary = model.get_input_embeddings().weight.size(0)
        self._numbers = count()

    def begin(self, request: ServedChat | ServedCompletion, model: str, adapter: Adapter | None) -> Pending:
        _require_supported(request)
        try:
            chat = ChatPrompt.of(self._chat, request) if isinstance(request, ServedChat) else None
            prompts = [self._chat.tokenize_start(chat.text, False)] if chat else self._prompts(request)
        except BadRow as error:
            raise Refusal(400, f"The request cannot be served: {error}.") from None
        mode = Mode(adapter, self._sampling(request))
        seed = secrets.randbits(62) if request.seed in (None, -1) else request.seed or 0
        jobs = []
        for prompt in prompts:
            max_tokens = self._max_tokens(request, prompt)
            for index in range(request.n or 1):
                number = next(self._numbers)
                call = Call(number, number, prompt, noise_key(seed + index), max_tokens, request.stop_strings)
                jobs.append(Job(mode, call))

        def reply() -> Reply:
            return Reply(request, model, prompts, [self._choice(request, chat, job) for job in jobs])

        return Pending(jobs, reply)

    def _prompts(self, request: Any) -> list[Ids]:
        if len(request.prompts) * (request.n or 1) > _MOST_RESPONSES:
            raise Refusal(400, f"A request may ask for at most {_MOST_RESPONSES:,} responses.")
        prompts = []
        for prompt in request.prompts:
            if isinstance(prompt, str):
                adds_tokens = request.add_special_tokens and not has_bos(self._tokenizer, prompt)
                prompts.append(self._chat.tokenize_start(prompt, adds_tokens))
            else:
                prompts.append(np.array(prompt, np.int32))
        return prompts

    def _max_tokens(self, request: ServedChat | ServedCompletion, prompt: Ids) -> int:
        if not len(prompt) or prompt.max() >= self._vocabulary:
            raise Refusal(400, f"A prompt needs tokens, each with an id under {self._vocabulary:,}.")
        room = self.max_model_len - len(prompt)
        if isinstance(request, ServedChat):
            wanted = request.max_completion_tokens or request.max_tokens or max(1, room)
        else:
            wanted = request.max_tokens or _COMPLETION_TOKENS
        if wanted > room:
            raise Refusal(
                400,
                f"This model's maximum context length is {self.max_model_len} tokens, and the request needs at least "
                f"{len(prompt)} for its prompt and {wanted} for a response. The server's max_context_length sets that.",
                "context_length_exceeded",
            )
        if (request.min_tokens or 0) > wanted:
            raise Refusal(400, f"min_tokens is above max_tokens, which is {wanted}.")
        return wanted

    def _sampling(self, request: ServedChat | ServedCompletion) -> Sampling:
        usual = self._usual
        temperature = usual.temperature if request.temperature is None else request.temperature
        end_tokens = {*(request.stop_token_ids or ()), *(() if request.ignore_eos else usual.end_tokens)}
        return replace(
            usual,
            temperature=temperature if temperature >= _COLDEST else 0.0,
            top_p=request.top_p or usual.top_p,
            repetition_penalty=request.repetition_penalty or usual.repetition_penalty,
            top_k=usual.top_k if request.top_k is None else max(0, request.top_k),
            min_p=(usual.min_p if request.min_p is None else request.min_p) or None,
            max_new_tokens=request.min_tokens or 1,  # each call has a limit of its own
            min_new_tokens=request.min_tokens or 0,
            end_tokens=tuple(sorted(end_tokens)),
            stop_strings=usual.stop_strings if request.stop is None else (),
        )

    def _choice(self, request: ServedChat | ServedCompletion, chat: ChatPrompt | None, job: Job) -> Choice:
        try:
            response = job.future.result()
        except UserError as error:
            raise Refusal(500, str(error)) from None
        if chat:
            message = chat.parse(self._chat, response, job.call.key)
        else:
            ids = response.ids[:-1] if response.ids[-1] in job.mode.sampling.end_tokens else response.ids
            text = continuation(self._tokenizer, job.call.prompt, ids, request.skip_special_tokens is not False)
            message = {"role": "assistant", "content": text}
        content = before_stop(message["content"], job.mode.sampling.stop_strings + request.stop_strings)
        return Choice(response, {**message, "content": content}, token_texts(self._tokenizer, request, response))


def _require_supported(request: ServedChat | ServedCompletion) -> None:
    request.require_supported()
    for name, value in (request.model_extra or {}).items():
        if value and name in _UNSUPPORTED and value != _UNSUPPORTED[name]:
            raise Refusal(400, f"{name} is not supported.")
    if int(request.logprobs or 0) not in (0, 1):
        raise Refusal(400, "logprobs may be 0 or 1: only the drawn tokens' are given.")
