"""The words that entities' names share, such as India in "Police (India)" and "Citizen (India)"."""

import re
import zlib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from tkg_jax.data.graph import MAX_IDS

WORD_IDS = 4096
"""Words are hashed to this many ids, so that a new entity needs no new weights. Id 0 is padding."""
_WORDS_PER_NAME = 4
_WORD = re.compile(r"[^\W\d_]+")


class LastWords(NamedTuple):
    ids: Int[np.ndarray, "names words"]
    spellings: Int[np.ndarray, "names words"]
    """Unlike the ids, these differ for different words. 0 is padding."""


def last_words(names: Sequence[str]) -> LastWords:
    """Each name's last few words, whatever the other names are. Qualifiers tend to come last."""
    numbers: dict[str, int] = {}
    rows = [[numbers.setdefault(word, len(numbers) + 1) for word in _words_of(name)] for name in names]
    spellings = _last_few(rows)
    return LastWords(np.array([0, *map(_id_of, numbers)], np.int32)[spellings], spellings)


def shared_since(words: LastWords, first_time: Int[np.ndarray, " names"]) -> Int[np.ndarray, "names words"]:
    """For each word, the time at which a second name that has it first occurs; after all times if none does."""
    spelling, time = words.spellings.ravel(), np.repeat(first_time, _WORDS_PER_NAME)
    order = np.lexsort((time, spelling))
    distinct, first, count = np.unique(spelling[order], return_index=True, return_counts=True)
    since = np.full(spelling.max() + 1, MAX_IDS, np.int32)
    since[distinct[count > 1]] = time[order[first[count > 1] + 1]]
    return since[words.spellings]


def shared_words(names: Sequence[str]) -> Int[np.ndarray, "names words"]:
    """Each name's last few words among those that any other name has too."""
    words = [_words_of(name) for name in names]
    counts = Counter(word for name in words for word in name)
    ids = {word: _id_of(word) for word, count in counts.items() if count > 1}
    return _last_few([[ids[word] for word in name if word in ids] for name in words])


def _words_of(name: str) -> list[str]:
    return list(dict.fromkeys(_WORD.findall(name.casefold())))


def _id_of(word: str) -> int:
    return 1 + zlib.crc32(word.encode()) % (WORD_IDS - 1)


def _last_few(rows: list[list[int]]) -> Int[np.ndarray, "names words"]:
    padded = [([0] * _WORDS_PER_NAME + row)[-_WORDS_PER_NAME:] for row in rows]
    return np.array(padded, np.int32).reshape(-1, _WORDS_PER_NAME)
