import os

import pytest

from lightning_qdaq.redaction import (
    find_secrets,
    redact_arguments,
    redact_text,
    redact_values,
)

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
