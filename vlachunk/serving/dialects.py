"""What the client sends for each of the executor's messages, and what it makes of the answers."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from vlachunk.control.messages import Delivery, Failure, Message, Prepare, Reply, Request
from vlachunk.errors import ChunkError, InputError, PolicyError
from vlachunk.observations import read_inputs, split_observation, split_reading
from vlachunk.serving import protocol
from vlachunk.serving.address import ClientOptions
from vlachunk.serving.jpeg import compress
from vlachunk.serving.openpi import LAYOUTS, as_frame, to_openpi
from vlachunk.serving.packing import pack, unpack
from vlachunk.serving.wire import error_named
from vlachunk.spec import PolicySpec, numbered_joints
from vlachunk.types import Chunk, Observation, finite_array

MAX_REPLY_BYTES = 64 * 2**20
_UNKNOWN_LIMIT = 2**31


class OwnDialect:
    takes_turns = False  # whether a request must be answered before the next is sent
    patience_s = 4.0  # for the answer to a ping

    def __init__(self, metadata: dict[str, Any], options: ClientOptions) -> None:
        self.hello = protocol.parse(protocol.HELLO, metadata.get(protocol.METADATA_KEY))
        self._quality = options.jpeg

    def words(self, message: Message) -> dict[str, Any] | None:
        if isinstance(message, Prepare):
            task = message.task if message.wants_draft else None
            return dict(protocol.Reset(id=message.id, draft_for=task, has_weights=message.has_weights))
        if not isinstance(message, Request):
            return dict(protocol.Withdraw())
        spec, observation, committed = self.hello.spec, message.observation, message.committed
        spec.require_task(message.task)
        frame = self._frame(observation)
        if spec.history > 1:
            earlier = list(observation.get("history", ()))[1 - spec.history :]
            frame["history"] = list(map(self._frame, earlier))
        if committed is not None:
            joints = spec.action_keys or numbered_joints(spec.action_size)
            committed = finite_array("`committed`", committed, joints, rows=True)
        return dict(
            protocol.Ask.model_construct(
                id=message.id,
                observation=frame,
                task=message.task,
                committed=committed,
                lead=min(message.lead, protocol.MAX_LEAD_TICKS),
                streams=message.streams,
                continues=message.continues,
                proposal=message.proposal,
            )
        )

    def answer(self, data: bytes | str) -> Reply:
        sent = protocol.parse(protocol.TO_CLIENT, _unpacked(data))
        if isinstance(sent, protocol.Ready):
            return Prepare(sent.id, None, draft=sent.draft)
        if isinstance(sent, protocol.Refusal):
            return Failure(sent.id, error_named(sent.kind, sent.message))
        return Delivery(sent.id, sent.chunk, sent.infer_ms / 1000)

    def _frame(self, observation: Observation) -> Observation:
        images, state = read_inputs(observation, self.hello.spec, copies=False)
        if quality := self._quality:
            return as_frame({name: compress(each, quality) for name, each in images.items()}, state)
        return as_frame(images, state)


class OpenpiDialect:
    """It has no ids, so an answer belongs to the one request that is out."""

    takes_turns = True
    patience_s = 300.0  # openpi's server answers no ping while it computes, and its first call compiles

    def __init__(self, metadata: dict[str, Any], options: ClientOptions) -> None:
        if options.jpeg:
            raise InputError("openpi's protocol has no JPEG, so leave that option out.")
        self._layout, self._asked = LAYOUTS[options.keys or "libero"], 0
        if protocol.METADATA_KEY in metadata:
            self.hello = protocol.parse(protocol.HELLO, metadata[protocol.METADATA_KEY])
            return
        digest = hashlib.sha256(pack(metadata)).hexdigest()[:16]
        self.hello = protocol.Hello(
            name="openpi",
            description="An openpi server's policy, which does not state its joints, cameras or rate.",
            decoding="plain",
            lossy=False,
            weights_hash=digest,
            identity=digest,
            batches=False,
            stores_joints=False,
            max_message_bytes=_UNKNOWN_LIMIT,
            spec=PolicySpec(start_timeout_s=self.patience_s),
        )

    def words(self, message: Message) -> dict[str, Any] | None:
        """None for what the protocol cannot say."""
        if not isinstance(message, Request):
            return None
        self.hello.spec.require_task(message.task)
        if not isinstance(message.observation, Mapping):
            raise InputError(f"An observation is a dict, not {type(message.observation).__name__}.")
        images, state = split_observation(message.observation) or split_reading(message.observation)
        if not images and not state.size:  # the stand-in for a policy that states nothing
            raise ChunkError("The observation has neither a camera nor a joint.")
        state = finite_array("The state", state, numbered_joints(state.size), rows=False)
        self._asked = message.id
        return to_openpi(
            self._layout, {n: np.asarray(each) for n, each in images.items()}, state, message.task
        )

    def answer(self, data: bytes | str) -> Reply:
        reply = _unpacked(data)
        try:
            actions = np.array(reply["actions"], np.float32)
        except (KeyError, TypeError, ValueError):
            raise InputError(f"It has no numbers as 'actions'. Its keys are {list(reply)}.") from None
        return Delivery(self._asked, Chunk(np.atleast_2d(actions), lossy=reply.get("lossy") is True), 0.0)


def _unpacked(data: bytes | str) -> dict[str, Any]:
    if isinstance(data, str):
        raise PolicyError(f"The server answered with an error: {data.strip()[-2000:]}")
    return unpack(data)
