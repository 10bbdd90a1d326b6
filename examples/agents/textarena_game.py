"""A TextArena game as an environment. It needs `pip install textarena`.

longstraw train --model_name Qwen/Qwen3-4B --environment_factory examples/agents/textarena_game.py:Game \
    --train_data examples/agents/numbers.jsonl --max_completion_length 2048
"""

import threading

import textarena

# Episodes run at the same time, and TextArena draws a game from Python's one global generator.
_DRAWING = threading.Lock()


class Game:
    def reset(self, number: int, **_) -> str:
        self._game = textarena.make("GuessTheNumber-v0-raw")
        with _DRAWING:
            self._game.reset(num_players=1, seed=number)  # a group's episodes all get the same game
        self._is_over = False
        return f"{self._news()}\nMake each move by calling play."

    def play(self, move: str) -> str:
        """Make a move.

        Args:
            move: The move in the game's own form, such as [7].
        """
        if self._is_over:
            raise ValueError("The game is over.")
        self._is_over, _ = self._game.step(move)
        return "The game is over." if self._is_over else self._news()

    def get_reward(self) -> float:
        if not self._is_over:
            return 0.0
        rewards, _ = self._game.close()
        return rewards[0]

    def _news(self) -> str:
        player, observations = self._game.get_observation()
        return "\n".join(text for sender, text, _ in observations if sender != player)
