import os
from dataclasses import dataclass
from pathlib import Path

import pytest

from lightning_qdaq import ArgumentError, Command, load_results
from lightning_qdaq.redaction import (
    find_secrets,
    redact_arguments,
    redact_text,
    redact_values,
)
from lightning_qdaq.store.identity import encode_params, without_secrets
from tests.sweeping import sweep

VALUE = "s3cr3t-value"
SECRET_NAMES = """
    token hub_token hubToken api-key apikey wandb.api_key HF_TOKEN AWS_SECRET_ACCESS_KEY PGPASSWORD
    client_secret NEPTUNE_API_TOKEN db.password MY_TOKEN
"""
PLAIN_NAMES = "tokenizer max_tokens pad_token eos_token sort_key key token_file secret_size monkey"
# Put together here, so that no scanner takes this file for a leak.
SHAPES = [
    prefix + rest
    for prefix, rest in [
        ("hf_", "NotARealToken123"),
        ("sk-", "proj-" + "aB3" * 12),
        ("ghp_", "a1B" * 12),
        ("AKIA", "A1" * 8),
        ("eyJ", "abcdefgh.abcdefgh.abcdefgh"),
    ]
]


def spellings(name):
    return [
        f"train --{name}={VALUE} --lr 1",
        f"train --{name} {VALUE} --lr 1",
        f"train --{name} '{VALUE}' --lr 1",
        f"['train', '--{name}', '{VALUE}']",
        f"train +{name}={VALUE}",
        f"Namespace(lr=1, {name}='{VALUE}')",
        f'{{"{name}": "{VALUE}"}}',
        f'+os.environ["{name}"] = "{VALUE}"',
        f"hub:\n+  {name}: {VALUE}\nlr: 1",
        f"https://host/file?{name}={VALUE}&n=1",
    ]


@pytest.mark.parametrize("name", SECRET_NAMES.split())
def test_a_value_goes_if_its_name_marks_it_and_nothing_else_does(name):
    for text in spellings(name):
        assert redact_text(text) == text.replace(VALUE, "***")
    assert redact_arguments([f"--{name}", "a b c d", f"{name}=a b c d", "x"]) == [
        *(f"--{name}", "***", f"{name}=***", "x")
    ]
    assert redact_values({"a": [{name: VALUE}], "lr": 1}) == {"a": [{name: "***"}], "lr": 1}


@pytest.mark.parametrize("name", PLAIN_NAMES.split())
def test_the_words_of_language_models_stay(name):
    for text in spellings(name):
        assert redact_text(text) == text
    assert redact_arguments([f"--{name}", VALUE]) == [f"--{name}", VALUE]


def test_flags_vocabulary_and_names_of_models_stay():
    arguments = ["--use_auth_token", "--lr", "1", "--token=cls", "--new_token=<|im_start|>"]
    arguments += ["--hf_token=True", "hf_transformers4training", "sk-learn-gradient-boosting-v2"]
    assert redact_arguments(arguments) == arguments


@pytest.mark.parametrize("token", SHAPES)
def test_a_well_known_token_goes_under_any_name(token):
    assert redact_text(f"401 for {token}.") == "401 for ***."
    assert redact_arguments(["-t", token]) == ["-t", "***"]
    assert redact_values({"x": token}) == {"x": "***"}


def test_passwords_in_addresses_and_headers_go():
    assert redact_text("mysql://me:p@ss@db:3306/x") == "mysql://me:***@db:3306/x"
    assert redact_text("-H 'Authorization: Bearer abcd1234'") == "-H 'Authorization: Bearer ***'"


def test_a_known_secret_goes_wherever_a_program_prints_it():
    os.environ["WANDB_API_KEY"] = "0123456789abcdef"
    known = find_secrets(["--password", "correct horse"], {"A_TOKEN": VALUE, "LR": "0.00000001"})
    text = f"0123456789abcdef, correct horse, {VALUE}, 0.00000001"
    assert redact_text(text, known) == "***, ***, ***, 0.00000001"


@pytest.mark.parametrize("unit", ["a", "-", "key", "token='", "://a:", "eyJ-", " ", "sk-"])
def test_long_text_is_no_trap_for_the_patterns(unit):
    assert redact_text(unit * 30_000)


@pytest.mark.parametrize(
    "arguments",
    [
        ["bash", "-c", f"HF_TOKEN={VALUE} python t.py"],
        ["bash", "-lc", f"export HF_TOKEN={VALUE}; python t.py"],
        ["sh", "-c", f"python t.py --hub_token {VALUE} --lr 1"],
        ["docker", "run", f"--env=WANDB_API_KEY={VALUE}", "image"],
    ],
)
def test_a_secret_within_an_argument_is_found_and_the_rest_stays(arguments):
    assert find_secrets(arguments) == [VALUE]
    assert redact_arguments(arguments) == [each.replace(VALUE, "***") for each in arguments]


def test_a_token_as_a_users_name_or_in_a_header_goes():
    assert redact_text(f"https://{'a1' * 10}@host/x git@host") == "https://***@host/x git@host"
    assert redact_text(f"Authorization: Token {VALUE}") == "Authorization: Token ***"


@dataclass(frozen=True)
class Hub:
    api_key: str
    retries: int = 3


@pytest.mark.parametrize("value", [Hub(VALUE), ["--lr", "1", "--hub_token", VALUE]], ids=type)
def test_a_secret_within_a_parameter_is_neither_shown_nor_stored(value):
    assert repr(redact_values({"x": value})["x"]) == repr(value).replace(VALUE, "***")
    assert VALUE not in repr(without_secrets(encode_params({"x": value})))
    assert VALUE in repr(value)


def test_a_command_hides_its_secret_and_takes_none_under_a_plain_name():
    assert repr(Command(f"t --api_key={VALUE}")) == "Command(\"t '--api_key=***'\")"
    Command("t --api_key={api_key} --token={t}").check_configs([{"api_key": VALUE, "t": "cls"}])
    for command in (Command("t --api_key={k}"), Command("t", env={"HF_TOKEN": "{k}"})):
        with pytest.raises(ArgumentError, match="passes the parameter 'k' as a secret"):
            command.check_configs([{"k": VALUE}])


def test_the_report_of_a_killed_program_has_no_secret_from_its_log():
    Path("job.sh").write_text('echo "401 for $2 and $MY_API_KEY"; kill -KILL $$')
    command = Command(f"sh job.sh --hub_token {VALUE}", env={"MY_API_KEY": VALUE[::-1]})
    (trial,) = sweep(command, on_failure="continue")
    assert VALUE in trial.log.read_text()
    page = load_results("out").save_html("page.html").read_text()
    assert "SIGKILL" in page
    assert VALUE not in page
    assert VALUE[::-1] not in page
