"""Rows of preferences, in each of TRL's forms, and rows with a teacher's prompt."""

DOCUMENT = "".join(f"{number * 7919 % 1000} " for number in range(25))
# Two questions on one document, a prompt that is too short to share, and one prompt with two pairs.
PAIRS = [
    {"prompt": DOCUMENT + "first?", "chosen": " yes", "rejected": " no, not at all, and never again"},
    {"prompt": DOCUMENT + "second?", "chosen": " It is 7919, or so they say.", "rejected": " 12"},
    {"prompt": "Hi", "chosen": " there", "rejected": " you"},
    {"prompt": "Good", "chosen": " morning", "rejected": " riddance</s>"},
    {"prompt": DOCUMENT + "first?", "chosen": " sure", "rejected": " hm"},
    {"prompt": "Bye", "chosen": " now", "rejected": " then"},
]
TAUGHT = [
    {"prompt": f"Question {number}?", "teacher_prompt": f"{DOCUMENT} Question {number}?"} for number in range(3)
] + [{"prompt": DOCUMENT[:70], "teacher_prompt": "In short"}]


def as_chats(pair):
    sides = {name: [{"role": "assistant", "content": pair[name]}] for name in ("chosen", "rejected")}
    return {"prompt": [{"role": "user", "content": pair["prompt"]}], **sides}


def with_implicit_prompt(pair):
    return {name: pair["prompt"] + pair[name] for name in ("chosen", "rejected")}
