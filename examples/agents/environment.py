"""An environment written for TRL, which trains here unchanged. Its row gives a number, and the model has to guess it.

longstraw train --model_name Qwen/Qwen3-4B --environment_factory examples/agents/environment.py:Guessing \
    --train_data examples/agents/numbers.jsonl --max_completion_length 2048
"""


class Guessing:
    def reset(self, number: int, **_) -> str:
        self._number = number
        self.guesses = 0
        self.has_won = False
        return "I am thinking of a number from 1 to 100. Find it in as few guesses as you can."

    def guess(self, number: int) -> str:
        """Guess the number.

        Args:
            number: Your guess.
        """
        self.guesses += 1
        self.has_won |= number == self._number
        if number == self._number:
            return "Right!"
        return "Higher." if number < self._number else "Lower."

    def get_reward(self) -> float:
        return self.has_won * 0.95**self.guesses
