"""`longstraw serve` answers requests in OpenAI's and vLLM's forms."""

import os
from collections.abc import Sequence
from pathlib import Path

from longstraw.cli.settings import SettingsParser, given_settings, settings_from

SUMMARY = "Serve a run or a model, with an OpenAI-compatible API and vLLM's routes for adapters."

_HELP_TEXTS = {
    "model_name": "The base model, for a checkpoint that does not name its own.",
    "max_completion_length": "The usual length of a response, which memory is planned for. A request may ask for more.",
    "max_context_length": "The most tokens in a prompt and its response together. YaRN extends a model whose own limit "
    "is lower. Unset: the model's own limit, or the run's if that is higher.",
}


def run(argv: Sequence[str]) -> None:
    parser = SettingsParser("serve", SUMMARY, takes_model=True, help_texts=_HELP_TEXTS)
    parser.add_number_flags([("port", 8000, "The port to listen on. 0 takes a free one.")])
    parser.add_argument("--host", default="127.0.0.1", help="The address to listen on. Any but loopback needs a key.")
    parser.add_argument("--api_key", metavar="KEY", help="The key that requests must have. Default: VLLM_API_KEY.")
    parser.add_argument(
        "--adapter_dir", type=Path, metavar="FOLDER", help="Let requests load adapters and weights from this folder."
    )
    parser.add_argument("--served_model_name", metavar="NAME", help="Its name in requests. Default: RUN_OR_MODEL.")
    parser.add_argument(
        "--cached_tokens",
        type=int,
        metavar="N",
        help="The most tokens of earlier prompts whose state is kept. Default: the context's, and at least 32,768.",
    )
    parser.add_argument(
        "--logprobs_mode",
        choices=["raw_logprobs", "processed_logprobs"],
        default="raw_logprobs",
        help="Whether log-probabilities are from before the temperature, as by default, or from after the filters.",
    )
    arguments = parser.parse(argv)
    settings_from(arguments)  # to report a bad setting before torch is imported

    from longstraw.serve.run import ServerOptions, open_server

    options = ServerOptions(
        host=arguments.host,
        port=arguments.port,
        api_key=(arguments.api_key or os.environ.get("VLLM_API_KEY", "")).strip() or None,
        adapter_dir=arguments.adapter_dir,
        served_model_name=arguments.served_model_name,
        cached_tokens=arguments.cached_tokens,
        logprobs_mode=arguments.logprobs_mode,
    )
    settings = given_settings(arguments)
    with open_server(arguments.run_or_model, arguments.checkpoint, options, settings) as (url, scheduler):
        print(url, flush=True)
        scheduler.run()
