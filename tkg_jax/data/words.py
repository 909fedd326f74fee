"""The words that entities' names share, such as India in "Police (India)" and "Citizen (India)"."""

import re
import zlib
from collections import Counter
from collections.abc import Sequence

import numpy as np
from jaxtyping import Int

WORD_IDS = 4096
"""Words are hashed to this many ids, so that a new entity needs no new weights. Id 0 is padding."""
_WORDS_PER_NAME = 4
_WORD = re.compile(r"[^\W\d_]+")


def shared_words(names: Sequence[str]) -> Int[np.ndarray, "names words"]:
    """Each name's last few words among those that another name has too. Qualifiers tend to come last."""
    words = [list(dict.fromkeys(_WORD.findall(name.casefold()))) for name in names]
    counts = Counter(word for name in words for word in name)
    ids = {word: 1 + zlib.crc32(word.encode()) % (WORD_IDS - 1) for word, count in counts.items() if count > 1}
    rows = [([0] * _WORDS_PER_NAME + [ids[word] for word in name if word in ids])[-_WORDS_PER_NAME:] for name in words]
    return np.array(rows, np.int32).reshape(-1, _WORDS_PER_NAME)
