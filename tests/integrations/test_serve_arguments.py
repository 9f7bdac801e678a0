from unittest import mock

import pytest
from diffusers.commands.serve import ServeCommand

import s2fast


@pytest.mark.parametrize("arguments", ["model --remote", "--remote model", "model --rem --flavor a100-large"])
def test_serve_rejects_a_remote_job_before_the_command_runs(monkeypatch, arguments):
    monkeypatch.setattr(ServeCommand, "run", run := mock.Mock())
    with pytest.raises(s2fast.UnsupportedError, match=r"--remote.*Omit the flag"):
        s2fast.serve(arguments.split())
    run.assert_not_called()
    s2fast.serve([token for token in arguments.split() if not token.startswith("--rem")])
    run.assert_called_once()
