"""What a caller may give as prompts, turned into token ids."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from workbench.engine.settings import token_ids
from workbench.errors import CacheFullError, InputError, ModelError
from workbench.models.model import Model
from workbench.models.tokenizer import Tokenizer, has_vocabulary

log = logging.getLogger(__name__)

type Prompt = str | Iterable[int] | Sequence[Mapping[str, Any]]
type Prompts = Prompt | Iterable[Prompt]


def encode_prompts(
    model: Model, prompts: Prompts, n_vocab: int, room: int, chat: bool = False, continues: bool = False
) -> list[list[int]]:
    """Each must fit in `room` tokens. One that `continues` a sequence gets nothing that belongs at a text's start."""
    encoded = []
    for index, prompt in enumerate(_listed(prompts)):
        if isinstance(prompt, str) and chat:
            prompt = [{"role": "user", "content": prompt}]
        if isinstance(prompt, str):
            prompt = model.tokenizer.prompt(prompt, continues)
        elif isinstance(prompt, list | tuple) and prompt and isinstance(prompt[0], Mapping):
            prompt = model.tokenizer.chat(prompt)[len(model.tokenizer.opening) if continues else 0 :]
        ids = token_ids(f"prompt {index}", prompt, n_vocab).tolist()
        if not ids:
            raise InputError(f"prompt {index} is empty, so there is nothing to continue")
        if len(ids) > room:
            raise CacheFullError(
                f"prompt {index} has {len(ids):,} tokens, but the context has room for {room:,}; raise n_ctx"
            )
        encoded.append(ids)
    return encoded


def tokenizer_if_any(model: Model) -> Tokenizer | None:
    """Without one, as with random weights, prompts are ids and results have no text."""
    try:
        return model.tokenizer
    except ModelError as error:
        if has_vocabulary(model.metadata):
            log.warning("warning: going on with ids alone, so with no text, BOS or end token: %s", error)
        return None


def _listed(prompts: Any) -> list[Any]:
    """A text, a list of ids or a list of messages is one prompt."""
    prompts = prompts.tolist() if hasattr(prompts, "tolist") else prompts
    if isinstance(prompts, str):
        return [prompts]
    if not isinstance(prompts, Iterable) or isinstance(prompts, Mapping | bytes):
        raise InputError(f"a prompt is a text, a list of token ids or a list of messages, not {prompts!r:.40}")
    items = list(prompts)
    return [items] if items and isinstance(items[0], int | np.integer | Mapping) else items
