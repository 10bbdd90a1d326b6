import pytest

from longstraw.rewards.builtin import BUILTIN_REWARDS


@pytest.mark.parametrize(
    ("name", "completion", "answer", "score"),
    [
        ("exact_match", " The Eiffel  Tower.", "eiffel tower", 1),
        ("exact_match", "It is the Eiffel Tower", "Eiffel Tower", 0),
        ("exact_match", "$2,125.00", 2125, 1),
        ("exact_match", "18", 18.0, 1),
        ("exact_match", "35", "3.5", 0),
        ("exact_match", "5", "-5", 0),
        ("exact_match", "5", ".5", 0),
        ("exact_match", "0.5", ".5", 1),
        ("exact_match", "10", "100", 0),
        ("exact_match", "Paris", ["Lyon", "paris"], 1),
        ("exact_match", "The", "The", 0),
        ("exact_match", "", "?", 0),
        ("contains", "I think it is 4821.", "4821", 1),
        ("contains", "48210", "4821", 0),
        ("contains", "ab4821", "4821", 0),
        ("contains", "4821.5", "4821", 0),
        ("contains", "pages 3-5", "5", 1),
        ("contains", "concatenate", "cat", 0),
        ("contains", "So: she left, and never came back!", "She left and never came back.", 1),
        ("contains", "\u7b54\u6848\u662f\u5317\u4eac\u3002", "\u5317\u4eac", 1),
        ("contains", "anything", "The", 0),
        ("contains", "anything", "", 0),
        ("choice", "B", "B", 1),
        ("choice", " (b).", "B", 1),
        ("choice", "A", "a", 1),
        ("choice", "C", "B", 0),
        ("choice", "A. to study form", "(A)", 1),
        ("choice", "B. Vitamin C", "B. Vitamin C", 1),
        ("choice", "The answer is **C** because", "C", 1),
        ("choice", "The answer is A because", "A", 1),
        ("choice", "A is wrong, so the answer is D", "D", 1),
        ("choice", "I would pick D here", "D", 1),
        ("choice", "A man went to the barn", "A", 0),
        ("choice", "Answer: A man went", "A", 0),
        ("choice", "Both", "B", 0),
        ("choice", "A, B, C, D", "A", 0),
        ("choice", "The answer is A or B", "A", 0),
        ("choice", "A. one\nB. two", "A", 0),
        ("choice", "A. one B. two", "A", 0),
        ("choice", "B. Vitamin C.", "B", 1),
        ("choice", "B. John F. Kennedy", "B", 1),
        ("choice", "D. Both A and B.", "D", 1),
        ("choice", "The answer is A since it", "A", 1),
        ("choice", "The answer is not A", "A", 0),
        ("choice", "", "?", 0),
    ],
)
def test_worked_cases(name, completion, answer, score):
    as_chat = [{"role": "assistant", "content": completion}]
    assert BUILTIN_REWARDS[name](completions=[completion, as_chat], answer=[answer] * 2) == [score] * 2
