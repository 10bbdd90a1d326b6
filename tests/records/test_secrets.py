"""Keeping secrets out of a run's files."""

from longstraw.records.secrets import without_secrets


def test_the_recorded_command_holds_no_secret():
    command = "run.py --hf_token one --api-key=two --x exported-value --max_tokens 5 https://me:three@host/a".split()
    wanted = "run.py --hf_token ? --api-key=? --x ? --max_tokens 5 https://?@host/a ?".replace("?", "<hidden>")
    assert (
        without_secrets([*command, "hf_" + "a" * 30], {"JUDGE_KEY": "exported-value", "HOME": "run.py"})
        == wanted.split()
    )
