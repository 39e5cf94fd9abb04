"""Turn text into tokens. A word's token is a hash, so there is no vocabulary to build or save."""

import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, lru_cache

from briskrl.errors import notify

TOKENS = 2**24  # 0 is padding
_WORD = re.compile(r"\w+|[^\w\s]")
_noted: list[dict[tuple[int, ...], str]] = []


@contextmanager
def noting_texts() -> Iterator[dict[tuple[int, ...], str]]:
    """Yield a dict that gains, by its tokens, each text that this process reads in the block."""
    texts: dict[tuple[int, ...], str] = {}
    _noted.append(texts)
    try:
        yield texts
    finally:
        _noted.pop()


def tokenize(text: str, length: int) -> tuple[int, ...]:
    """Return a token for each word and punctuation mark, cut or padded to this length."""
    tokens = _tokenize(text, length)
    for texts in _noted:
        texts[tokens] = text
    return tokens


@lru_cache(maxsize=4096)
def _tokenize(text: str, length: int) -> tuple[int, ...]:
    words = _WORD.findall(text)
    if len(words) > length:
        _warn_of_cut(length)
    tokens = [1 + zlib.crc32(word.encode()) % (TOKENS - 1) for word in words[:length]]
    return (*tokens, *[0] * (length - len(tokens)))


@cache
def _warn_of_cut(length: int) -> None:
    notify(f"a text has over {length} words, and the agent sees no more. Raise text_length.")
