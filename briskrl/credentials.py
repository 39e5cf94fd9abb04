"""Keep secrets, such as a simulator's API key, out of all that a run stores."""

import ipaddress
import os
import re
from typing import Any

NOT_STORED = "<secret object>"  # stands for a secret that no interpolation gives
_SECRET_NAME = re.compile(r"(^|_)(KEY|APIKEY|TOKEN|SECRET|PASSWORD|PASSWD)$", re.IGNORECASE)
_SECRET_KEY = re.compile(
    r"(^|[._])(passw(or)?d|(api|access|secret)_?key|(api|access|auth|bearer)_token|client_secret)$",
    re.IGNORECASE,
)
# A game may have a `secret` or a `pad_token`, so under these names the text must look like a key.
_DOUBTFUL_KEY = re.compile(r"(^|[._])(token|key|secret)$", re.IGNORECASE)
_RANDOM_TEXT = re.compile(r"(?=.*\d)(?=.*[A-Za-z])[\w+/=.-]{12,}")
_TYPED = "BRISKRL_TYPED_"  # begins the name of a variable that carries a typed secret past Hydra
_SHORTEST = 8  # a shorter value would be found in other text by chance
_resolved: dict[str, str] = {}  # the secrets that this process has seen, with their sources


class Secret(str):
    """Text that came from `${oc.env:...}`, or from a resolver of the user's.

    Attributes:
        source: the interpolation that gives it, which is what is stored.
    """

    source: str

    @classmethod
    def of(cls, text: str, source: str) -> "Secret":
        secret = cls(text)
        secret.source = _resolved[text] = NOT_STORED if _TYPED in source else source
        for name in re.findall(r"oc\.env:\s*(\w+)", source):
            _resolved.setdefault(os.environ.get(name, ""), _interpolation_of(name))
        return secret

    def __repr__(self) -> str:
        return repr(self.source)


def looks_secret(key: object, text: object) -> bool:
    """Whether text that was given under this key is a credential."""
    if not (isinstance(key, str) and isinstance(text, str) and text):
        return False
    is_doubtful = _DOUBTFUL_KEY.search(key) and _RANDOM_TEXT.fullmatch(text)
    is_pem_key = "PRIVATE KEY-----" in text
    return bool(text == NOT_STORED or is_doubtful or is_pem_key or _SECRET_KEY.search(key))


def from_variable(text: str) -> str:
    """Return an interpolation that gives the text, in this process and in its children."""
    name = f"{_TYPED}{sum(each.startswith(_TYPED) for each in os.environ)}"
    os.environ[name] = text
    return _interpolation_of(name)


def _interpolation_of(variable: str) -> str:
    return f"${{oc.env:{variable}}}"


def in_environment() -> dict[str, str]:
    """Return the values of variables with names like API_KEY, each with its interpolation."""
    names = filter(_SECRET_NAME.search, os.environ)
    return {os.environ[name]: _interpolation_of(name) for name in names}


def known_secrets() -> dict[str, str]:
    return in_environment() | _resolved


def hide(text: str, secrets: dict[str, str] | None = None) -> str:
    """Replace each secret in the text by its source. By default that is every known secret."""
    secrets = known_secrets() if secrets is None else secrets
    found = [each for each in secrets if len(each) >= _SHORTEST and each in text]
    if not found:
        return text
    pattern = "|".join(map(re.escape, sorted(found, key=len, reverse=True)))
    return re.sub(pattern, lambda match: secrets[match[0]], text)


def escape(value: object) -> Any:
    """Keep OmegaConf from reading any `${` in these settings as a reference."""
    if isinstance(value, dict):
        return {key: escape(item) for key, item in value.items()}
    if isinstance(value, list):
        return [escape(item) for item in value]
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", value) if isinstance(value, str) else value


def is_loopback(host: str) -> bool:
    """Decided by the text alone, since looking a name up would contact another machine."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
