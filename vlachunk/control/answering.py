"""The policy's side of one executor: it drives an engine with that executor's messages."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from queue import SimpleQueue

from vlachunk.control.boundary import WrappedPolicy
from vlachunk.control.engine import Engine, Job, OneAtATime
from vlachunk.control.messages import Failure, Message, Prepare, Reply, Request, as_vlachunk_error


def serve(
    policy: WrappedPolicy, messages: SimpleQueue[Message | None], reply: Callable[[Reply], None]
) -> None:
    """Answer messages until None arrives. A newer message cuts a streaming answer short."""
    while (message := messages.get()) is not None:
        if isinstance(message, Request) and not messages.empty():
            continue
        for each in answer(policy, message):
            reply(each)
            if not messages.empty():
                break


def answer(policy: WrappedPolicy, message: Message) -> Iterator[Reply]:
    if isinstance(message, Prepare):
        yield _prepare(policy, message)
    elif isinstance(message, Request):
        engine: Engine[None] = Engine(OneAtATime())
        engine.add(None, Job(policy, message))
        while not engine.is_idle:
            yield from (reply for _, reply in engine.step())


def with_draft(session: WrappedPolicy, message: Prepare) -> Prepare:
    """The reply to it."""
    if not message.wants_draft or message.task is None:
        return message
    return replace(message, draft=session.draft_for(message.task, not message.has_weights))


def _prepare(policy: WrappedPolicy, message: Prepare) -> Prepare | Failure:
    try:
        if message.task is None:
            policy.load()
        else:
            policy.warm_up(message.task)
            policy.reset()
            return with_draft(policy, message)
    except KeyboardInterrupt:
        raise
    except BaseException as error:
        return Failure(message.id, as_vlachunk_error(error))
    return message
