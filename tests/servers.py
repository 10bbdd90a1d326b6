"""Servers on loopback for the tests: a stand-in for vLLM on stock transformers, a judge, and `longstraw serve`."""

import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from longstraw.serve.run import ServerOptions, open_server

DROP = object()  # as a reply, it closes the connection
_LOADING = threading.Lock()  # `from_pretrained` patches its own classes while it runs, so two must never overlap


class JsonServer:
    """Answers with what `handle(route, body)` returns: JSON, or a status with JSON and perhaps headers."""

    def __init__(self, handle):
        self.requests = []
        outer = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                body = json.loads(self.rfile.read(int(self.headers.get("content-length", 0))) or "null")
                outer.requests.append((self.path, body, self.headers.get("authorization")))
                reply = handle(self.path.partition("?")[0], body)
                if reply is DROP:
                    return
                status, content, *headers = reply if isinstance(reply, tuple) else (200, reply)
                data = json.dumps(content).encode()
                self.send_response(status)
                for name, value in {"content-length": len(data), **dict(*headers)}.items():
                    self.send_header(name, str(value))
                self.end_headers()
                self.wfile.write(data)

            do_POST = do_GET

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 256

            def handle_error(self, *_):  # a client may leave before its reply
                pass

        self._server = Server(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()

    def bodies(self, route):
        return [body for path, body, _ in self.requests if path.partition("?")[0] == route]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._server.shutdown()
        self._server.server_close()


def error(status, message):
    return status, {"error": {"message": message, "code": status}}


def chat_reply(text):
    return {"choices": [{"message": {"role": "assistant", "content": text}}]}


class FakeVllm(JsonServer):
    """`tamper(route, body, answer)` may replace any reply. `answer()` gives the true one."""

    def __init__(self, folder, processed=False, max_rank=16, length=512, tamper=None, ignores_adapters=False):
        self.folder, self.processed, self.max_rank, self.length = str(folder), processed, max_rank, length
        self.tamper = tamper or (lambda route, body, answer: answer())
        self.ignores_adapters = ignores_adapters
        self.drawn = {}  # by prompt and response, the log-probabilities with which its tokens were really drawn
        self._lock = threading.Lock()
        self.restart()
        super().__init__(lambda route, body: self.tamper(route, body, lambda: self._answer(route, body)))

    def restart(self):
        self.models = {"base": self._load(self.folder)}
        self.version = "default"

    def sampled(self):
        """The requests for training, without those that try the server."""
        return [body for body in self.bodies("/v1/completions") if body["max_tokens"] > 1]

    def _load(self, folder):
        with _LOADING, torch.random.fork_rng():
            return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    def _answer(self, route, body):
        with self._lock:
            if route == "/v1/models":
                cards = [{"id": name, "parent": "base"} for name in list(self.models)[1:]]
                return {"data": [{"id": "base", "root": self.folder, "max_model_len": self.length}, *cards]}
            if route == "/v1/load_lora_adapter":
                return self._load_adapter(body["lora_name"], body["lora_path"])
            if route == "/v1/unload_lora_adapter":
                return "Success" if self.models.pop(body["lora_name"], None) else error(404, "cannot be found")
            if route == "/collective_rpc":
                self.models["base"] = self._load(body["kwargs"]["weights_path"])
            if route == "/v1/completions":
                return self._complete(body) if body["model"] in self.models else error(404, "does not exist")
            if route == "/update_weight_version":
                self.version = body["new_version"]
            return {"success": True, "weight_version": self.version}

    def _load_adapter(self, name, path):
        rank = json.loads((Path(path) / "adapter_config.json").read_text())["r"]
        if name in self.models:
            return error(400, f"The lora adapter '{name}' has already been loaded.")
        if rank > self.max_rank:
            return error(500, f"LoRA rank {rank} is greater than max_lora_rank {self.max_rank}.")
        model = self._load(self.folder)
        with torch.random.fork_rng():
            self.models[name] = model if self.ignores_adapters else PeftModel.from_pretrained(model, path)
        return "Success"

    @torch.no_grad()
    def _complete(self, body):
        choices = []
        for index in range(body["n"]):
            generator = torch.Generator().manual_seed(body["seed"] + index)
            ids, reported, true = [], [], []
            while len(ids) < body["max_tokens"] and not set(ids[-1:]) & set(body["stop_token_ids"]):
                logits = self.models[body["model"]](input_ids=torch.tensor([body["prompt"] + ids])).logits[0, -1]
                scores = logits / body["temperature"]
                if body["top_k"]:
                    scores[scores < scores.topk(body["top_k"]).values[-1]] = -torch.inf
                ids.append(int(torch.multinomial(scores.softmax(-1), 1, generator=generator)))
                true.append(scores.log_softmax(-1)[ids[-1]].item())
                reported.append(true[-1] if self.processed else logits.log_softmax(-1)[ids[-1]].item())
            self.drawn[tuple(body["prompt"]), tuple(ids)] = true
            reason = "stop" if ids[-1] in body["stop_token_ids"] else "length"
            choice = {"index": index, "token_ids": ids, "finish_reason": reason, "prompt_token_ids": body["prompt"]}
            choices.append({**choice, "logprobs": {"token_logprobs": reported}})
        return {"model": body["model"], "choices": choices}


@contextmanager
def serving(model, settings=None, **options):
    """Run `longstraw serve` in a thread, and yield its address and its scheduler."""
    settings = {"device": "cpu", "dtype": "float32", **(settings or {})}
    with open_server(model, None, ServerOptions(port=0, **options), settings) as (url, scheduler):
        thread = threading.Thread(target=scheduler.run)
        thread.start()
        try:
            yield url, scheduler
        finally:
            scheduler.stop()
            thread.join()
