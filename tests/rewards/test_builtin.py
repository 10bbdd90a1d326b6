from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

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
        ("exact_match", "<answer>Lyon</answer> or rather <answer> Paris </answer>", "Paris", 1),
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
        ("choice", "Neither B nor D fits. So \\boxed{C}", "C", 1),
        ("choice", "A. is wrong.\n$\\boxed{\\text{C}}$", "A", 0),
        ("choice", "The correct option is B, while C is false", "B", 1),
        ("choices", "A, C and D", "ACD", 1),
        ("choices", "The answers are DB.", "BD", 1),
        ("choices", "A", "AB", 0),
        ("choices", "A, C and D are correct", "ACD", 1),
        ("choices", "(A), (C)", "A", 0),
        ("choices", "A. one\nC. three", "AC", 1),
        ("choices", "B\n\nA. is wrong\nC. is too", "B", 1),
        ("choices", "<answer>AC</answer>", "AC", 1),
        ("choices", "So \\boxed{BD}", "BD", 1),
        ("choices", "A or B", "A", 0),
        ("choices", "A man said so", "A", 0),
        ("f1", "The cat sat, on a mat!", "cat on mat", 2 * (3 / 4) * 1 / (3 / 4 + 1)),
        ("f1", "b b b", ["x", "b c"], 2 * (1 / 3) * (1 / 2) / (1 / 3 + 1 / 2)),
        ("f1", "well-known", "wellknown", 1),
        ("f1", "The", "The", 0),
        ("f1", "\u5317\u4eac\u3002", "\u5317\u4eac\u5e02", 0.8),
        ("rouge_l", "police kill the gunman", "police killed the gunman", 0.75),  # these two are from Lin's paper
        ("rouge_l", "the gunman kill police", "police killed the gunman", 0.5),
        ("rouge_l", "", "words", 0),
        ("number", "9 * 2 = $18 a day.", "9 * 2 = <<9*2=18>>18\n#### 18", 1),
        ("number", "#### 2125.00\nfor 3 days", "#### 2,125", 1),
        ("number", "\\boxed{1{,}000} in 2 ways", 1000, 1),
        ("number", "18, or rather 19", "18", 0),
        ("number", "-$10", "-10", 1),
        ("number", "10", "-10", 0),
        ("number", "It is 0.", 0, 1),
        ("number", "none", "18", 0),
        ("number", "#### 1. Eggs\n16 - 7 = 9\n#### 2. Money\nShe makes $18.", "18", 1),
        ("number", "\\boxed{\\frac{1}{2}}", "2", 0),
        ("number", "\\boxed{\\text{18}} in 2 ways", "18", 1),
        ("number", "0.75", "3/4", 1),
        ("number", "4", "3/4", 0),
        ("gsm8k", "so #### 2,125", "2125", 1),
        ("gsm8k", "It is 18", "18", 0),
        ("recall", "They are 123 and ABC9", ["123", "abc", "77"], 2 / 3),
        ("recall", "anything", [""], 0),
        ("recall_any", "in France", ["Paris", "france"], 1),
        ("recall_any", "France.", " France ", 1),
        ("math_verify", "So it is \\boxed{0.5}", "\\frac{1}{2}", 1),
        ("math_verify", "\\boxed{2}", "2\\sqrt{3}", 0),
        ("math_verify", "$\\sqrt{12}$", "2\\sqrt{3}", 1),
        ("math_verify", "", "3", 0),
    ],
)
def test_worked_cases(name, completion, answer, score):
    as_chat = [{"role": "assistant", "content": completion}]
    assert BUILTIN_REWARDS[name](completions=[completion, as_chat], answer=[answer] * 2) == pytest.approx([score] * 2)


@given(*[st.lists(st.sampled_from("wxyz"), min_size=1, max_size=70)] * 2)
def test_rouge_l_is_the_longest_common_subsequence(found, wanted):
    @cache
    def longest(i, j):
        if not (i and j):
            return 0
        return longest(i - 1, j - 1) + 1 if found[i - 1] == wanted[j - 1] else max(longest(i - 1, j), longest(i, j - 1))

    (score,) = BUILTIN_REWARDS["rouge_l"]([" ".join(found)], [" ".join(wanted)])
    assert score == pytest.approx(2 * longest(len(found), len(wanted)) / (len(found) + len(wanted)))
