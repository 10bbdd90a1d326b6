"""The column `teacher_prompt`: what a teacher reads in place of the student's prompt."""

from dataclasses import replace

from longstraw.data.conversation.columns import read_part
from longstraw.data.parsing.columns import look_up
from longstraw.data.row import Row

TEACHER_PROMPT = "teacher_prompt"


def has_teacher_prompt(row: Row) -> bool:
    return look_up(row.columns, TEACHER_PROMPT) not in (None, "", [])


def as_teacher_sees(row: Row) -> Row:
    """Return the row with its teacher's prompt. Where the student's is a chat, a string is its last user message."""
    if not has_teacher_prompt(row):
        return row
    prompt = read_part(look_up(row.columns, TEACHER_PROMPT), TEACHER_PROMPT, set())
    if isinstance(prompt, str) and not isinstance(row.prompt, str):
        users = [index for index, message in enumerate(row.prompt) if message["role"] == "user"]
        last = max(users, default=len(row.prompt))
        prompt = [*row.prompt[:last], {"role": "user", "content": prompt}, *row.prompt[last + 1 :]]
    return replace(row, prompt=prompt, inserted=())
