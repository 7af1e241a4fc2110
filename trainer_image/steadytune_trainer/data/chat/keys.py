"""The keys of a message that we do not read. Each reaches the template, is harmless, or stops the job."""

import re
from collections.abc import Collection
from dataclasses import replace

from steadytune.errors import BadInput
from steadytune_trainer.data.chat.chat_format import ChatFormat
from steadytune_trainer.data.rows.media import ignore_line, is_media, no_media
from steadytune_trainer.data.rows.messages import Conversation, is_blank

_HARMLESS = re.compile(
    r"(.*_)?(id|uuid|idx|index|identifier|time|timestamp|date|source|url|model|tokens|count)|.*_at|created"
    r"|type|status|lang(uage)?|meta(data)?|usage|logprobs|(finish|stop)_reason|cache_control|is_error"
)


def with_keys_checked(conversation: Conversation, form: ChatFormat, ignored: Collection[str]) -> Conversation:
    """Its `other_keys` are then those that are not used."""
    if not conversation.other_keys:
        return conversation
    kept = conversation.without_keys(ignored)
    unused = []
    for key in conversation.other_keys:
        holders = [index for index, each in enumerate(kept.messages) if not is_blank(each.get(key))]
        if holders and is_media(key, kept.messages[holders[0]][key]):
            raise no_media(f"{key} in message {holders[0] + 1}", key, ignored)
        if not holders or _HARMLESS.fullmatch(key):
            unused.append(key)
        elif _rendered(kept.without_keys([key]), form) == _rendered(kept, form):
            raise BadInput(
                f"message {holders[0] + 1} has the key {key}, which neither steadytune nor the chat template "
                f"reads. Move its value to a key that is read; or, to train without it, write under "
                f"spec.data: {ignore_line(key, ignored)}"
            )
    return replace(kept, other_keys=tuple(unused))


def _rendered(conversation: Conversation, form: ChatFormat) -> str:
    return form.render(conversation.messages, conversation.tools, {**form.args, **conversation.args})
