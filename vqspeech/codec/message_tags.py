"""Message tags, which identify the message that a packet belongs to."""

import os
import secrets
from itertools import count

from vqspeech.container.constants import MAX_MESSAGE_TAG
from vqspeech.utils.validation import check_integer

_TAG_COUNT = MAX_MESSAGE_TAG + 1
_first_tag_by_pid: dict[int, int] = {}
_message_counter = count()


class GeneratedTag(int):
    """A tag from `generate_message_tag`. It is unique enough that packets need no message ID."""


def check_message_tag(message_tag: int) -> int:
    """Return the public `tag` argument as an integer, or raise if it is out of range."""
    if isinstance(message_tag, GeneratedTag):
        return message_tag
    return check_integer("tag", message_tag, 0, MAX_MESSAGE_TAG)


def generate_message_tag() -> int:
    """Return the next tag of this process, which cycles through all tags from a random start."""
    first_tag = _first_tag_by_pid.setdefault(os.getpid(), secrets.randbelow(_TAG_COUNT))
    return GeneratedTag((first_tag + next(_message_counter)) % _TAG_COUNT)
