"""Detecting and redacting credentials, by the names that hold them and by detect-secrets' patterns."""

import json
import os
import re
from codecs import BOM_BE, BOM_LE
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cache
from pathlib import PurePosixPath
from typing import Any, Literal

Syntax = Literal["code", "config", "prose"]

REDACTED = "REDACTED"
MAX_SCANNED_BYTES = 1 << 20  # a larger input file is data, and is not scanned
MAX_CREDENTIAL_FILE_BYTES = 1 << 16  # a larger file is data, whatever its name
MIN_SEARCHED_LENGTH = 6  # a shorter credential is redacted where it is named, and not searched for elsewhere

# These match a name in snake case.
CREDENTIAL_NAME = re.compile(
    r"(^|_)(password|passwd|passphrase|secret|credentials?|apikey|token|authorization|webhook(_url)?"
    r"|(api|access|secret|private|auth|account|license|wandb|kaggle|comet)_key(_id)?)$"
)
VOCABULARY_TOKEN_NAME = re.compile(
    r"(^|_)(pad|eos|bos|sos|unk|oov|mask|cls|class|sep|start|end|stop|special|blank|prompt|placeholder"
    r"|initializer|instance|image|next|last|first|per|max|min|num)_token$"
)
AMBIGUOUS_NAME = re.compile(r"(^|_)(key|auth|pass|pwd|pat)$")  # a credential only if its value looks random
RANDOM_TEXT = re.compile(r"(?<![A-Za-z0-9])(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{16}")
# A number, a boolean, a reference to a variable, or markup such as <pad>.
HARMLESS_VALUE = re.compile(
    r"(?i)-?[\d.]{1,5}|true|false|none|null|yes|no|~|\?\?\?|\$[({\d].*|(?-i:\$[A-Z_]+)|[<\[{].*|"
)
FILE_PATH = re.compile(r"(~|\.\.?)?/([\w.-]{1,19}/)+[\w.-]{1,19}|[\w./~-]+\.(json|ya?ml|txt|pem|env|toml)")
ASSIGNMENT = re.compile(
    r"""(?<![\w.-])(?P<name>[\w.-]{3,80})["']?\]?[ \t]*(?::[ \t]*str[ \t]*=|[:=])[ \t]*"""
    r"""(?=(?P<quote>["'])(?P<quoted>[^"'\n]*)(?P=quote)"""
    r"""|(?:Bearer )?(?P<bare>(?!=)(?:(?!&\w+=)[^\s"',)}\]])+))"""
)
OPTION_DEFAULT = re.compile(r"""["']--(?P<name>[\w-]+)["'][^()]{0,200}?default=["'](?P<quoted>[^"'\n]*)""")
OPTION_VALUE = re.compile(r"""--(?P<name>[\w-]+) +(?P<bare>[^\s"'-][^\s"']*)""")
CONFIG_SUFFIXES = (".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".conf", ".gin", ".jsonnet", ".sh")
CANDIDATE_NAME = re.compile(r"(?i)pass|pwd|secret|cred|key|token|auth|webhook|pat")
# Only a line with a match is given to the detector, which takes a quarter of a second to import.
CANDIDATE_LINE = re.compile(r"[A-Za-z0-9]{16}|://\S+@")
# Formats that detect-secrets does not know: Hugging Face, W&B, Google, and keys with the prefix sk-.
OTHER_TOKENS = re.compile(
    r"\b(hf_[A-Za-z0-9]{30,}|wandb_v1_\w{30,}|AIza[\w-]{35}|github_pat_\w{40,}|sk-(?=[\w-]*\d)[\w-]{32,})"
)
PRIVATE_KEY = re.compile(r"-----BEGIN [A-Z ]*PRIVATE KEY-----.+?-----END [A-Z ]*PRIVATE KEY-----", re.DOTALL)
CREDENTIAL_FILE = re.compile(
    r"(^|/)(\.?secrets?|\.?credentials?|\.ssh|\.aws|\.kaggle|\.gnupg)/"
    r"|(^|/)(\.env(\..*)?|.*\.env|_netrc|id_(rsa|ecdsa|ed25519)|kaggle\.json"
    r"|([^/]*[._-])?(secrets?|credentials?|(api|wandb|access|private)[_-]?keys?|token|password"
    r"|service[_-]account)(\.(ya?ml|json|toml|ini|cfg|conf|txt))?|[^/]*\.(pem|p12|pfx)"
    r"|\.(?!project-root)[^/.]+)$",
    re.IGNORECASE,
)


def is_credential(name: str, value: str) -> bool:
    """Return whether the option, variable or key `name` holds a credential when its value is `value`."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])|[\W_]+", "_", name).lower().strip("_")
    if value == REDACTED or HARMLESS_VALUE.fullmatch(value):
        return False
    if CREDENTIAL_NAME.search(name):
        return not VOCABULARY_TOKEN_NAME.search(name) and not FILE_PATH.fullmatch(value)
    return bool(AMBIGUOUS_NAME.search(name) and RANDOM_TEXT.search(value) and name not in ("pwd", "oldpwd"))


def is_credential_file(name: str) -> bool:
    """Return whether the path `name`, with forward slashes, is by convention a store of credentials."""
    return bool(CREDENTIAL_FILE.search(name))


@cache
def _load_patterns() -> list[re.Pattern[str]]:
    """Return detect-secrets' patterns for the tokens of known services. Its verification is never used."""
    from detect_secrets.core.plugins.util import get_mapping_from_secret_type_to_class

    detectors: Any = get_mapping_from_secret_type_to_class()
    excluded = ("Public IP (ipv4)", "Private Key")  # no credential, and only the header of one
    denylists = [getattr(cls, "denylist", ()) for name, cls in detectors.items() if name not in excluded]
    return [OTHER_TOKENS, *(pattern for denylist in denylists for pattern in denylist)]


def _detect_tokens(text: str) -> Iterator[str]:
    yield from PRIVATE_KEY.findall(text)
    for line in filter(CANDIDATE_LINE.search, text.splitlines()):
        for match in (match for pattern in _load_patterns() for match in pattern.finditer(line)):
            # A pattern's last group is the credential, unless it is only a prefix such as ghp.
            group = match[match.lastindex or 0]
            yield group if len(group) > 12 or match[0].startswith("://") else match[0].strip()


class Redactor:
    """Replaces credentials with `REDACTED`. A credential that it has found once, it finds in any text."""

    def __init__(self, search_environment: bool = True) -> None:
        """With `search_environment`, the credentials in this process's variables are known from the start."""
        self.credentials = set[str]()
        for name, value in os.environ.items() if search_environment else ():
            if is_credential(name, value):
                self.credentials.add(value)

    def redact_value(self, name: str, value: str) -> str:
        if not is_credential(name, value):
            return self.redact_text(value)
        self.credentials.add(value)
        return REDACTED

    def redact_arguments(self, args: Sequence[str]) -> list[str]:
        """Redact a command line: `--name VALUE`, `--name=VALUE` and Hydra's `name=VALUE`."""
        redacted = []
        for previous, argument in zip(["", *args], args, strict=False):
            name, separator, value = argument.partition("=")
            if previous[:1] == "-" and "=" not in previous and argument[:1] != "-":
                redacted.append(self.redact_value(previous, argument))
            elif separator and re.fullmatch(r"[\w.+@~-]+", name):
                redacted.append(f"{name}={self.redact_value(name, value)}")
            else:
                redacted.append(self.redact_text(argument))
        return redacted

    def redact_tree(self, value: Any, name: str = "", all_strings: bool = False) -> Any:
        """Redact the strings in nested dicts and lists. A list under the key `args` is a command line."""
        if isinstance(value, dict):
            return {key: self.redact_tree(item, str(key), all_strings) for key, item in value.items()}
        if isinstance(value, list):
            if name == "args" and not all_strings and all(isinstance(item, str) for item in value):
                return self.redact_arguments(value)
            return [self.redact_tree(item, name, all_strings) for item in value]
        if all_strings and value is not None and (isinstance(value, str) or is_credential(name, str(value))):
            self.credentials.add(str(value))
            return REDACTED
        return self.redact_value(name, value) if isinstance(value, str) else value

    def redact_text(self, text: str, syntax: Syntax = "config") -> str:
        """In `code` only a string literal is a named credential, and in `prose` no plain word is one."""
        spans = set()
        patterns = (ASSIGNMENT, OPTION_DEFAULT, OPTION_VALUE) if CANDIDATE_NAME.search(text) else ()
        for match in (match for pattern in patterns for match in pattern.finditer(text)):
            group = "quoted" if match.groupdict().get("quoted") is not None else "bare"
            name, value = match["name"], match[group]
            is_expression = syntax == "code" and group == "bare"
            is_vocabulary = name.lower() == "token" and (len(value) < 12 or " " in value)
            is_word = (syntax == "prose" or is_vocabulary) and not re.search(r"[\d_]|\w{20}", value)
            if CANDIDATE_NAME.search(name) and not (is_expression or is_word) and is_credential(name, value):
                self.credentials.add(value)
                spans.add(match.span(group))
        for start, end in sorted(spans, reverse=True):
            text = text[:start] + REDACTED + text[end:]
        for token in set(_detect_tokens(text)) - {REDACTED}:
            self.credentials.add(token)
            text = text.replace(f":{token}@", f":{REDACTED}@")
        return self.redact_known(text, syntax)

    def redact_known(self, text: str, syntax: Syntax = "config") -> str:
        """Redact the credentials found so far, apart from short numbers and words such as `default`."""
        for credential in sorted(self.credentials, key=len, reverse=True):
            is_word = syntax != "config" and credential.isalpha() and credential.islower()
            is_common = (is_word or credential.isdigit()) and len(credential) < 12
            if len(credential) >= MIN_SEARCHED_LENGTH and not is_common:
                text = text.replace(credential, REDACTED)
        return text

    def redact_file(self, name: str, content: bytes) -> bytes:
        """Redact the `content` of the file `name`. Of a credential file, only keys and numbers remain."""
        codec = (
            ("utf-16", "replace") if content.startswith((BOM_LE, BOM_BE)) else ("utf-8", "surrogateescape")
        )
        text, suffix = content.decode(*codec), PurePosixPath(name).suffix.lower()
        syntax: Syntax = "config" if suffix in CONFIG_SUFFIXES else "prose"
        syntax = "code" if suffix in (".py", ".json") else syntax  # their strings may hold prose
        if suffix != ".py" and is_credential_file(name) and 0 < len(content) <= MAX_CREDENTIAL_FILE_BYTES:
            redacted = self.redact_text(self._redact_credential_file(text), syntax)
        else:
            redacted = text if "\0" in text else self.redact_text(text, syntax)
        return content if redacted == text else redacted.encode(*codec)

    def _redact_credential_file(self, text: str) -> str:
        import yaml

        with suppress(yaml.YAMLError, ValueError, TypeError, RecursionError):
            if isinstance(document := yaml.safe_load(text), dict):
                return json.dumps(self.redact_tree(document, all_strings=True), indent=2) + "\n"  # YAML too
        lines = []
        for line in map(str.strip, text.splitlines()):
            if match := re.fullmatch(r"((?:export )?[\w.-]{1,60} *= *)([\"']?)([^=].*?)\2", line):
                is_number = re.fullmatch(r"-?[\d.e-]{1,8}", match[3])
                value = match[3] if is_number else self.redact_tree(match[3], match[1].strip(" ="), True)
                lines.append(f"{match[1]}{match[2]}{value}{match[2]}")
            elif re.fullmatch(r"\[[\w. -]{1,60}\]", line):  # a section of an INI or TOML file
                lines.append(line)
            elif line and line[0] != "#":
                self.credentials.add(line)
        return "".join(f"{line}\n" for line in lines or [REDACTED])
