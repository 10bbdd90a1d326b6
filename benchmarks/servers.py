"""Training from servers: that it learns and outlasts a restart, what overlap gains, and how fast a judge scores.

The trainer and `longstraw serve` are two processes of one thread each.
"""

import argparse
import asyncio
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import median

import aiohttp
from aiohttp import web

from benchmarks.harness.command import print_row, require
from longstraw.records.lines import read_lines
from longstraw.rewards.event_loop import BackgroundLoop

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEMO = Path(__file__).parents[1] / "examples/demo.yaml"
KILLED_AFTER_STEP = 15
TIMED_STEPS = 9
JUDGE_SECONDS = 1


def start(*arguments: object) -> subprocess.Popen[bytes]:
    command = [sys.executable, "-m", "longstraw", *map(str, arguments)]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    return subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def finish(process: subprocess.Popen[bytes], run: Path) -> list[dict]:
    if process.wait():
        raise SystemExit(f"{process.args} failed:\n{(run / 'train.log').read_text()[-2000:]}")
    return list(read_lines(run / "metrics.jsonl"))


def train(folder: Path, name: str, *flags: object) -> tuple[subprocess.Popen[bytes], Path]:
    data = ["--train_data", folder / "train.jsonl", "--eval_data", "null"]
    flags_of_data = data[:2] if "--eval_data" in flags else data
    return start("train", DEMO, *flags_of_data, "--output_dir", folder / name, *flags), folder / name


class Served:
    def __init__(self, folder: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{port}"
        self._arguments = ("serve", MODEL, "--port", port, "--adapter_dir", folder)
        self._process = start(*self._arguments)

    def restart(self) -> None:
        self.close()
        self._process = start(*self._arguments)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


@contextmanager
def web_server(handle: Callable[[web.BaseRequest], Awaitable[web.Response]]) -> Iterator[str]:
    async def listen() -> web.ServerRunner:
        runner = web.ServerRunner(web.Server(handle))
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        return runner

    with closing(BackgroundLoop()) as loop:
        runner = loop.submit(listen()).result()
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
        loop.submit(runner.cleanup()).result()


def learning(folder: Path) -> dict[str, bool]:
    """The demo, with the server killed and started again in the middle."""
    targets = {}
    print_row("max_staleness", "Held-out reward", "Largest gap of a step", "Training", header=True)
    with closing(Served(folder)) as server:
        for staleness in (0, 2):
            flags = ["--vllm_server_base_url", server.url, "--max_staleness", staleness]
            process, run = train(folder, f"learning-{staleness}", "--eval_data", folder / "eval.jsonl", *flags)
            while process.poll() is None and len(list(read_lines(run / "metrics.jsonl"))) < KILLED_AFTER_STEP:
                time.sleep(0.5)
            server.restart()
            metrics = finish(process, run)
            before, after = read_lines(run / "evals.jsonl")
            gap = max(line["sampling/sampling_logp_difference/mean"] for line in metrics)
            seconds = sum(line["time/step"] for line in metrics)
            print_row(staleness, f"{before['reward']:.2f} to {after['reward']:.2f}", f"{gap:.3f}", f"{seconds:.0f} s")
            targets[f"it learns with max_staleness {staleness}"] = after["difference_low"] > 0
    return targets


def overlap(folder: Path) -> dict[str, bool]:
    """A proxy holds each reply of the server back, until it has taken as long as the trainer's update."""
    reply_seconds = 0.0
    one_at_a_time = asyncio.Lock()

    async def delay(request: web.BaseRequest) -> web.Response:
        body, headers = await request.read(), {"Content-Type": "application/json"}
        async with one_at_a_time, aiohttp.ClientSession() as session:
            due = time.monotonic() + (reply_seconds if b'"max_tokens": 6' in body else 0)
            try:
                async with session.request(
                    request.method, server.url + request.path, data=body, headers=headers
                ) as got:
                    response = web.Response(status=got.status, body=await got.read())
            except aiohttp.ClientError:  # it is still starting
                return web.Response(status=503)
            await asyncio.sleep(due - time.monotonic())
        return response

    def time_steps(name: str, staleness: int, steps: int) -> tuple[float, float]:
        """The median seconds of a step, and of its wait for the server. Every group has a gradient."""
        flags = ["--vllm_server_base_url", url, "--max_staleness", staleness, "--num_steps", steps, "--save_steps", 0]
        flags += ["--reward", f"{__file__}:by_place", "--learning_rate", 1e-6]
        metrics = finish(*train(folder, name, *flags))[1 : steps - staleness]  # the last step has nothing to overlap
        return median(line["time/step"] for line in metrics), median(line["time/sample"] for line in metrics)

    with closing(Served(folder)) as server, web_server(delay) as url:
        step, wait = time_steps("undelayed", 0, 4)
        reply_seconds = step - wait
        found = {staleness: time_steps(f"overlap-{staleness}", staleness, TIMED_STEPS) for staleness in (0, 1)}
    print(f"\nAn update takes {reply_seconds:.1f} s, and so does the server.\n")
    print_row("max_staleness", "Step", "Of that, waiting", "Steps an hour", header=True)
    for staleness, (step, wait) in found.items():
        print_row(staleness, f"{step:.2f} s", f"{wait:.2f} s", f"{3600 / step:.0f}")
    print(f"\nThe gain is {found[0][0] / found[1][0]:.2f}x.")
    return {"max_staleness 1 gives 1.7 times the steps": found[0][0] >= 1.7 * found[1][0]}


def by_place(completions: list[object]) -> list[int]:
    return list(range(len(completions)))


def judge(folder: Path) -> dict[str, bool]:
    """One step of the demo with 8 prompts, of 8 responses each."""
    times: list[float] = []

    async def answer(_request: web.BaseRequest) -> web.Response:
        times.append(time.monotonic())
        await asyncio.sleep(JUDGE_SECONDS)
        return web.json_response({"choices": [{"message": {"content": "[[YES]]"}}]})

    with web_server(answer) as url:
        flags = ["--reward", "judge", "--judge_base_url", url, "--judge_model", "any", "--check_reward", "false"]
        flags += ["--prompts_per_step", 8, "--num_steps", 1]
        (metrics,) = finish(*train(folder, "judged", *flags))
    seconds = metrics["time/reward"]
    span = max(times) + JUDGE_SECONDS - min(times)
    print(f"\nThe step waits {seconds:.2f} s for {len(times)} scores. The judge is at work for {span:.2f} s.")
    return {"64 responses are scored in under 3 s": len(times) == 64 and seconds < 3}


def main() -> None:
    parts = {"learning": learning, "overlap": overlap, "judge": judge}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts, nargs="+", default=list(parts))
    targets: dict[str, bool] = {}
    names = parser.parse_args().only
    with tempfile.TemporaryDirectory() as name:
        start("needles", name, "--model_name", MODEL).wait()
        for part in names:
            targets |= parts[part](Path(name))
    require(targets)


if __name__ == "__main__":
    main()
