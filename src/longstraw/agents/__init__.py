"""The users' side of episodes, on rank 0: tools, environments, rollout functions and agents. None of it needs torch.

A `Harness` runs one episode in a thread, and asks its `LiveEpisode` for responses. The `EpisodeRunner` passes those
calls on to the ranks that decode.
"""
