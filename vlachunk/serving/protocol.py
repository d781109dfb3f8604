"""Our own messages, version 1. They travel on openpi's wire, as a subprotocol: see docs/formats.md."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError

from vlachunk.control.draft import Draft
from vlachunk.control.messages import Proposal
from vlachunk.errors import InputError
from vlachunk.settings import describe_invalid
from vlachunk.spec import PolicySpec
from vlachunk.types import Chunk, ChunkRow

SUBPROTOCOL = "vlachunk.v1"
METADATA_KEY = "vlachunk"
MAX_LEAD_TICKS = 10_000

type Id = Annotated[int, Field(strict=True, ge=0)]


class _Message(BaseModel):
    """Unknown keys are ignored, so that a later release can add some."""

    model_config = ConfigDict(frozen=True, arbitrary_types_allowed=True)


class Hello(_Message):
    """Under `METADATA_KEY` in the metadata, which every client gets first."""

    name: str
    description: str
    decoding: str
    lossy: bool
    weights_hash: str
    identity: str  # equal for two servers only if they give the same actions
    batches: bool
    stores_joints: bool
    max_message_bytes: int
    spec: PolicySpec


class Ask(_Message):
    """It replaces the request in flight, as the next two do."""

    type: Literal["ask"] = "ask"
    id: Id
    observation: dict[str, Any]
    task: str
    committed: np.ndarray | None = None
    lead: Annotated[int, Field(ge=0, le=MAX_LEAD_TICKS)] = 0
    streams: bool = True
    continues: ChunkRow | None = None
    proposal: Proposal | None = None


class Withdraw(_Message):
    type: Literal["cancel"] = "cancel"


class Reset(_Message):
    type: Literal["reset"] = "reset"
    id: Id
    draft_for: str | None = None  # an instruction
    has_weights: bool = False


class Rows(_Message):
    """All of a chunk that is verified so far."""

    type: Literal["chunk"] = "chunk"
    id: Id
    chunk: Chunk
    infer_ms: float


class Ready(_Message):
    type: Literal["ready"] = "ready"
    id: Id
    draft: Draft | None = None


class Refusal(_Message):
    type: Literal["error"] = "error"
    id: Id
    kind: str  # the name of one of our errors
    message: str


type ToServer = Ask | Withdraw | Reset
type ToClient = Rows | Ready | Refusal

TO_SERVER: TypeAdapter[ToServer] = TypeAdapter(Annotated[ToServer, Field(discriminator="type")])
TO_CLIENT: TypeAdapter[ToClient] = TypeAdapter(Annotated[ToClient, Field(discriminator="type")])
HELLO = TypeAdapter(Hello)


def parse[Parsed](kind: TypeAdapter[Parsed], message: object) -> Parsed:
    try:
        return kind.validate_python(message)
    except ValidationError as error:
        raise InputError(f"The message is not valid in {SUBPROTOCOL}. {describe_invalid(error)}") from None
