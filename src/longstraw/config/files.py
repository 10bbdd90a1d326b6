"""Reading and writing settings files: YAML for a run's settings, and `.env` for its environment."""

import io
import json
from pathlib import Path
from typing import Any

import yaml
from dotenv import load_dotenv

from longstraw.config.settings import LongStrawConfig
from longstraw.errors import UserError

MAX_FILE_BYTES = 2**20
MAX_DEPTH = 20


def read_settings(path: Path) -> dict[str, Any]:
    """Read the settings in a YAML file, without validating them. Keys may be in any case, and have dashes."""
    document = parse_yaml(_read_text(path), str(path))
    if document is None:
        return {}
    if not isinstance(document, dict):
        raise UserError(f"{path} must hold settings, one `key: value` a line.")
    settings = {setting_name(str(key)): value for key, value in document.items()}
    if len(settings) < len(document):
        raise UserError(f"{path} gives one setting under two spellings. Keep one.")
    return settings


def write_settings(config: LongStrawConfig, path: Path) -> None:
    """Write every setting as YAML, the defaults too, in the table's order."""
    path.write_text(yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False), encoding="utf-8")


def load_environment(path: Path) -> None:
    """Add the variables in `path` to the environment, if that file exists. Variables that are set already win."""
    if path.is_file():
        load_dotenv(stream=io.StringIO(_read_text(path), newline=None))


def setting_name(key: str) -> str:
    """Return the standard spelling of a key or flag: `Num-Steps` becomes `num_steps`."""
    return key.strip().lower().replace("-", "_")


def parse_yaml(text: str, source: str) -> Any:
    """Parse YAML from a user. `source` names the file or flag in the `UserError` for invalid text."""
    try:
        return yaml.load(text, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(f"{source}{line}: not valid YAML: {error.problem}.") from None
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{source}: not valid YAML: {str(error).splitlines()[0]}.") from None


def _read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise UserError(f"{path} is over 1 MiB, too large for settings. Is it a data file?")
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8.") from None


class _StrictLoader(yaml.SafeLoader):
    """A safe YAML loader that also refuses repeated keys, deep nesting, and aliases that could multiply in size."""

    _depth = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
        event = self.peek_event()
        if self._depth > MAX_DEPTH:
            raise _yaml_error(f"it nests deeper than {MAX_DEPTH} levels", event.start_mark)
        self._depth += 1
        node = super().compose_node(parent, index)
        self._depth -= 1
        if isinstance(event, yaml.AliasEvent) and not isinstance(node, yaml.ScalarNode):
            raise _yaml_error("an alias may only repeat a single value", event.start_mark)
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise _yaml_error(f"'{key.value}' is given twice", key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def _yaml_error(text: str, mark: Any) -> yaml.MarkedYAMLError:
    return yaml.MarkedYAMLError(problem=text, problem_mark=mark)
