import pytest

from lightning_qdaq import __version__


def test_the_version_is_the_packages(qdaq):
    assert qdaq("--version").out == f"qdaq {__version__}\n"


@pytest.mark.parametrize("command", ["demo", "run", "status", "report", "devices"])
def test_each_command_is_listed_and_has_help(qdaq, command):
    assert f"    {command} " in qdaq("--help").out
    result = qdaq(command, "--help")
    assert result.status == 0
    assert result.out.startswith(f"usage: qdaq {command}")


@pytest.mark.parametrize(
    "arguments", [[], ["stats"], ["run"], ["run", "absent.yaml"], ["run", "."], ["status", ""]]
)
def test_bad_input_gives_status_2_and_a_message(qdaq, arguments):
    result = qdaq(*arguments)
    assert (result.status, result.out) == (2, "")
    assert "error: " in result.err
