"""Reading what a run folder says of its run. `docs/run-folder.md` describes the format."""

import json
from pathlib import Path
from typing import Any

from longstraw.config.files import read_settings
from longstraw.errors import UserError

FORMAT_VERSION = 1
# They suit the machine that the run was on, or are for its owner alone to allow, or come with each checkpoint.
_NOT_INHERITED = (
    "output_dir device memory_budget offload_dir chunk_size replay_batch_size replay_tokens sample_batch_size "
    "kept_tokens merge_lora cuda_graphs trust_remote_code tokenizer_name lora_rank num_gpus data_parallel_size "
    "shard_weights expert_parallel init config_overrides batch_size gradient_accumulation_steps "
    "accumulation_schedule prompts_per_step"
).split()


def is_run(folder: Path) -> bool:
    try:
        return (folder / "run.json").is_file() and (folder / "config.yaml").is_file()
    except OSError as error:
        raise UserError(f"Cannot read {folder}: {error.strerror}.") from None


def read_json(path: Path) -> dict[str, Any]:
    try:
        found = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None
    if not isinstance(found, dict):
        raise UserError(f"Cannot read {path}: it does not hold a JSON object.")
    return found


def read_record(folder: Path) -> dict[str, Any]:
    """Its `run.json`."""
    record = read_json(folder / "run.json")
    if record.get("format_version") != FORMAT_VERSION:
        raise UserError(f"{folder} is in format {record.get('format_version')}. Use a newer longstraw for it.")
    return record


def inherited_settings(folder: Path) -> dict[str, Any]:
    """Those of a run, for scoring or using its model. A reward that was only the layout's usual one is left unset."""
    record = read_record(folder)
    left_out = [*_NOT_INHERITED, *(["reward", "reward_weights"] if record.get("reward_was_unset") else [])]
    own = {name: value for name, value in read_settings(folder / "config.yaml").items() if name not in left_out}
    return own | ({"use_chat_template": False} if record.get("rows_were_plain_text") else {})
