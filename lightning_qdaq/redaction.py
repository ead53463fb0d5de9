"""Keep tokens and passwords out of what people share: journals, logs, tables and reports.

A value is a secret if its name says so, as in ``--hub_token`` or ``WANDB_API_KEY``, or if it has
the shape of a well-known kind of token. Redact only what is shown or stored, never what is run.
"""

from __future__ import annotations

import copy
import dataclasses
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

REDACTED = "***"

_SECRET_ENDINGS = (
    *("secret", "password", "passwd", "passphrase", "credential", "credentials"),
    *("authorization", "apikey", "apitoken", "authtoken", "accesstoken"),
)
# A key is mostly a dict's, and a token often a tokenizer's. The word before it tells which.
_ACCESS_WORDS = frozenset(
    {"api", "access", "auth", "secret", "private", "account", "license", "bearer", "refresh"}
    | {"session", "subscription", "hub", "hf", "huggingface", "github", "gitlab", "slack", "bot"}
    | {"wandb", "comet", "neptune", "mlflow", "kaggle", "openai", "anthropic", "aws", "azure"}
)
_TOKENIZER_WORDS = frozenset(
    {"pad", "padding", "bos", "eos", "eot", "sos", "unk", "unknown", "sep", "cls", "class", "mask"}
    | {"start", "end", "stop", "special", "blank", "image", "placeholder", "initializer", "per"}
    | {"delimiter", "trigger", "first", "last", "next", "max", "min", "num"}
)
# A flag's values, what is redacted already, and the placeholders of shells and templates.
_NO_VALUE = re.compile(r"|(?i:true|false|none|null)|\*\*\*.*|\$\{.*|\$[A-Z_]+|\{\w+\}")
_VOCABULARY_ENTRY = re.compile(r".{0,5}|[\d.]+|<.*>|\[.*\]")
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_SHELL_OPTION = re.compile(r"-[a-z]*c")  # The argument after it is a whole script.
_LEAST_LITERAL = 8  # A shorter secret could be part of any word, so it is found by its name only.

_TOKEN_SHAPES = re.compile(
    r"""
    (?<![A-Za-z0-9])
    (?: hf_(?=[a-z0-9]{0,40}[A-Z])[A-Za-z0-9]{16,}      # Hugging Face
      | sk-(?=[\w-]{0,60}[A-Z])[\w-]{20,}               # OpenAI, Anthropic
      | sk-(?:or-v1-)?[0-9a-z]{32,}
      | gh[pousr]_[A-Za-z0-9]{20,} | github_pat_\w{20,}
      | glpat-[\w-]{20,}                                # GitLab
      | wandb_v1_\w{20,}
      | A[KS]IA[A-Z0-9]{16}\b                           # AWS
      | AIza[\w-]{35}                                   # Google
      | xox[abeprs]-[\w-]{10,}                          # Slack
      | dapi[0-9a-f]{32}                                # Databricks
      | (?<![_-])eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,}     # JSON Web Tokens
    )
    | (?<=Bearer\ )[\w.~+/=-]{8,}
    | (?<=Authorization:\ (?:Token|Basic)\ )[\w.~+/=-]{8,}
    | (?<=https://)[\w-]{20,200}(?=@)                   # In the place of a user's name
    """,
    re.VERBOSE,
)
_URL_PASSWORD = re.compile(r"(://[^\s/:@]{0,200}:)[^\s/]{1,500}(?=@)")

_NAME = r"[\w.-]{0,80}(?:token|key|secret|passw(?:or)?d|passphrase|credentials?|authorization)"
_QUOTED = r"""(?<=")[^"\n]+(?=")|(?<=')[^'\n]+(?=')"""
_BARE = r"""(?<!["'])[^\s"'&]*[^\s"'&;]"""
_ASSIGNMENTS = [
    re.compile(pattern, re.IGNORECASE | re.MULTILINE)
    for pattern in (
        # name="value", name = 'value' and "name": "value"
        rf"""(?<![\w.-])(?P<name>{_NAME})["']?\]? ?[=:] ?["'](?P<value>{_QUOTED})""",
        # name=value
        rf"(?<![\w.-])(?P<name>{_NAME})=(?!=)(?P<value>{_BARE})",
        # --name value, also as two items of a printed list
        rf"""(?<![\w.-])(?P<name>-{_NAME})(?:["'],)? +["']?(?!-)(?P<value>{_QUOTED}|{_BARE})""",
        # name: value, as a line of YAML or of its diff
        rf"^[ +-]{{0,80}}(?P<name>{_NAME}): +(?P<value>{_BARE}) *$",
    )
]


def is_secret(name: str, value: object) -> bool:
    """Whether the name of an option, a parameter or a variable marks its value as a secret.

    Example:
        >>> is_secret("--hub_token", "abc"), is_secret("--max_tokens", "512")
        (True, False)
    """
    words = [word.lower() for word in _WORD.findall(name)]
    if not words or not isinstance(value, str | int) or _NO_VALUE.fullmatch(str(value)):
        return False
    last = words[-1]
    before = words[-2] if len(words) > 1 else ""
    if last.endswith(_SECRET_ENDINGS):
        return True
    if last in ("key", "token") and before in _ACCESS_WORDS:
        return True
    if last == "token" and before not in _TOKENIZER_WORDS:
        return not _VOCABULARY_ENTRY.fullmatch(str(value))
    return False


def redact_text(text: str, known: Iterable[str] = ()) -> str:
    """Return ``text``, such as an error or a diff, without the secrets in it.

    Args:
        known: Secrets to replace wherever they occur, as from ``find_secrets``. Those among this
            process's environment variables always are.
    """
    literals = {*known, *find_secrets(variables=os.environ)}
    for literal in sorted(literals, key=len, reverse=True):
        if len(literal) >= _LEAST_LITERAL:
            text = text.replace(literal, REDACTED)
    return _redact_patterns(text)


def redact_arguments(arguments: Sequence[str]) -> list[str]:
    """Return a command line without the secrets in it.

    Example:
        >>> redact_arguments(["train.py", "--api-key", "abc", "--tokenizer=bpe"])
        ['train.py', '--api-key', '***', '--tokenizer=bpe']
    """
    redacted = []
    for argument, secret in zip(arguments, _named_secrets(arguments), strict=True):
        redacted.append(_without_ending(argument, secret) if secret else redact_text(argument))
    return redacted


def redact_values(values: Mapping[Any, Any]) -> dict[Any, Any]:
    """Return parameters, settings or variables without the secrets in them, at any depth."""
    return {name: redact_value(str(name), value) for name, value in values.items()}


def redact_value(name: str, value: Any) -> Any:
    """Return the value of the parameter ``name`` as it may be shown."""
    if is_secret(name, value):
        return REDACTED
    if type(value) is str:
        return _redact_patterns(value)
    if type(value) is dict:
        return redact_values(value)
    if type(value) in (list, tuple):
        items = value
        if all(type(item) is str for item in value):  # They may be a program's arguments.
            items = map(_without_ending, value, _named_secrets(value))
        return type(value)(redact_value(name, item) for item in items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return _redact_fields(value)
    return value


def find_secrets(
    arguments: Sequence[str] = (), variables: Mapping[str, str] | None = None
) -> list[str]:
    """Return the values that their names mark as secrets. A program may print them anywhere."""
    found = [secret for secret in _named_secrets(arguments) if secret]
    for argument in arguments:  # It may be a shell's script, or set a variable.
        for pattern in _ASSIGNMENTS:
            matches = pattern.finditer(argument)
            found += [m["value"] for m in matches if is_secret(m["name"], m["value"])]
    for name, value in (variables or {}).items():
        is_path = value.startswith("/")  # As in GOOGLE_APPLICATION_CREDENTIALS.
        if is_secret(name, value) and not is_path:
            found.append(value)
    return list(dict.fromkeys(found))


def _named_secrets(arguments: Sequence[str]) -> list[str | None]:
    """For each argument, the secret with which it ends."""
    secrets: list[str | None] = []
    option = ""
    for argument in arguments:
        name, equals, value = argument.partition("=")
        if _SHELL_OPTION.fullmatch(option) and " " in argument:
            secrets.append(None)
        elif not argument.startswith("--") and is_secret(option, argument):
            secrets.append(argument)
        elif equals and " " not in name and is_secret(name, value):
            secrets.append(value)
        else:
            secrets.append(None)
        option = argument if argument.startswith("-") and not equals else ""
    return secrets


def _without_ending(argument: str, secret: str | None) -> str:
    return argument.removesuffix(secret) + REDACTED if secret else argument


def _redact_fields(record: Any) -> Any:
    """Return a copy of a dataclass without its secrets, or ``record`` itself if it has none."""
    redacted = record
    for field in dataclasses.fields(record):
        value = getattr(record, field.name, None)
        shown = redact_value(field.name, value)
        if shown is not value and repr(shown) != repr(value):
            redacted = copy.copy(redacted)
            object.__setattr__(redacted, field.name, shown)
    return redacted


def _redact_patterns(text: str) -> str:
    text = _TOKEN_SHAPES.sub(REDACTED, text)
    text = _URL_PASSWORD.sub(rf"\1{REDACTED}", text)
    for pattern in _ASSIGNMENTS:
        text = pattern.sub(_redact_assignment, text)
    return text


def _redact_assignment(match: re.Match[str]) -> str:
    if not is_secret(match["name"], match["value"]):
        return match[0]
    start, end = match.span("value")
    return match.string[match.start() : start] + REDACTED + match.string[end : match.end()]
