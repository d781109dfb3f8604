"""A server's address, with the client's options after its question mark."""

import ipaddress
from typing import Annotated, Literal, NamedTuple
from urllib.parse import parse_qsl, urlsplit

from pydantic import Field
from websockets import InvalidURI
from websockets.uri import parse_uri

from vlachunk.errors import InputError
from vlachunk.serving.access import KEY_VARIABLE
from vlachunk.settings import Settings, validated


class ClientOptions(Settings):
    jpeg: Annotated[int, Field(ge=1, le=100)] | None = None  # the quality
    keys: Literal["libero", "aloha", "droid", "lerobot"] | None = None  # given, it speaks openpi's protocol
    key_file: str | None = None


class Address(NamedTuple):
    url: str  # without the options
    options: ClientOptions

    @property
    def may_have_the_key(self) -> bool:
        """The environment's key is for the user's own servers, so it never crosses a network in clear."""
        place = parse_uri(self.url)
        try:
            is_loopback = place.host == "localhost" or ipaddress.ip_address(place.host).is_loopback
        except ValueError:
            is_loopback = False
        return place.secure or is_loopback or bool(self.options.key_file)


def read_address(source: str) -> Address:
    url, _, query = source.strip().partition("?")
    try:
        if "@" in urlsplit(url).netloc:  # results and traces store the address
            raise InputError(f"An address cannot hold a password. Put the key in {KEY_VARIABLE}.")
        parse_uri(url)
    except InputError:
        raise
    except (InvalidURI, ValueError) as error:
        raise InputError(f"{url!r} is not an address such as ws://workstation:8000: {error}") from error
    options = dict(parse_qsl(query, keep_blank_values=True))
    return Address(url, validated(ClientOptions, options, f"What follows {url}?"))
