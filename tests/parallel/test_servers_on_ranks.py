"""Training from servers on several ranks."""

from pathlib import Path

from tests.layouts import job, require_same_run, train, train_on_ranks
from tests.servers import FakeVllm


def test_two_ranks_that_sample_from_a_server_give_the_run_of_one_process():
    """With `top_k`, the ranks replay a probe together to learn which log-probabilities the server reports."""
    alone = job("llama", num_steps=2, prompts_per_step=2, chunk_size=32, top_k=5)
    layouts = [{"data_parallel_size": 1, "lora_rank": 0}, {"data_parallel_size": 2, "max_staleness": 1}]
    jobs = [{**alone, **layout} for layout in layouts]
    folder = Path("llama").absolute()
    with FakeVllm(folder, processed=True) as first, FakeVllm(folder, processed=True) as second:
        servers = [{"vllm_server_base_url": each.url} for each in (first, second)]
        train_on_ranks(2, [{**jobs[n], **servers[n], "output_dir": f"ranks-{n}"} for n in range(2)])
        for n in range(2):
            require_same_run(f"ranks-{n}", train({**jobs[n], **servers[n], "data_parallel_size": 1}))
