"""Counts what one in-process rank sends."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch


@contextmanager
def traffic(mesh):
    transport, sent = mesh._group.transport, SimpleNamespace(messages=0, notes=0, bytes=0)
    posting = patch.object(transport, "post", wraps=transport.post)
    with posting as post, patch.object(transport, "exchange", wraps=transport.exchange) as exchange:
        yield sent
    sizes = [len(call.args[1]) for call in post.call_args_list]
    sizes += [array.nbytes for call in exchange.call_args_list for _, array in call.args[0]]
    sent.messages, sent.notes, sent.bytes = len(sizes), post.call_count, sum(sizes)
