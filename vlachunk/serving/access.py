"""Who may connect: the key, a browser's origin, and TLS."""

import hmac
import ipaddress
import logging
import os
import re
import ssl
from pathlib import Path
from urllib.parse import urlsplit

from websockets.datastructures import Headers

from vlachunk.errors import InputError

KEY_VARIABLE, KEY_FILE_VARIABLE = "VLACHUNK_API_KEY", "VLACHUNK_API_KEY_FILE"
_MOST_KEY_CHARS = 512


def read_key(file: str | Path | None = None) -> str | None:
    """From the file if one is named, or else from the environment. No message repeats it."""
    source, key = KEY_VARIABLE, os.environ.get(KEY_VARIABLE) or None
    if file := file or (None if key else os.environ.get(KEY_FILE_VARIABLE)):
        source = f"the file {file}"
        try:
            with Path(os.path.expanduser(file)).open(encoding="utf-8-sig") as text:  # noqa: PTH111
                key = text.read(4 * _MOST_KEY_CHARS)
        except UnicodeDecodeError:
            raise InputError(
                f"The key in {source} is not UTF-8. Save it as that, and not as UTF-16."
            ) from None
        except OSError as error:
            raise InputError(f"Cannot read the key from {source}: {error.strerror}.") from error
    if key is not None and not re.fullmatch(f"[!-~]{{1,{_MOST_KEY_CHARS}}}", key := key.strip()):
        raise InputError(
            f"The key in {source} must be one line of 1 to {_MOST_KEY_CHARS} ASCII characters, and no spaces."
        )
    return key


def has_key(headers: Headers, key: str) -> bool:
    given = headers.get_all("Authorization")
    scheme, _, value = given[0].partition(" ") if len(given) == 1 else ("", "", "")
    is_equal = hmac.compare_digest(value.strip().encode(errors="replace"), key.encode())
    return is_equal and scheme.lower() in ("api-key", "bearer")


def is_cross_origin(headers: Headers, is_keyed: bool) -> bool:
    """Browsers always send an origin, and so do some libraries, which name the server itself."""
    origins, hosts = headers.get_all("Origin"), headers.get_all("Host")
    if not origins:
        return False
    try:
        origin = urlsplit(origins[0])
        if not is_keyed and origin.hostname != "localhost":
            # A site can point its own name at this machine, but cannot take its address, or send the key.
            ipaddress.ip_address(origin.hostname or "")
    except ValueError:
        return True
    return len(origins) > 1 or [origin.netloc] != hosts


def silent_logger() -> logging.Logger:
    """For the WebSocket library, which would log each bad handshake, and when debugging, the key."""
    logger = logging.Logger("vlachunk.websockets", logging.CRITICAL)
    logger.disabled = True
    return logger


def tls_context(certificate: Path | None, key: Path | None) -> ssl.SSLContext | None:
    if not (certificate or key):
        return None
    if not (certificate and key):
        raise InputError("Give --tls-cert and --tls-key together.")
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    try:
        context.load_cert_chain(certificate, key, password=b"")  # or an encrypted key would ask for one
    except OSError as error:
        raise InputError(
            f"Cannot use the certificate {certificate} with the key {key}. Both must be PEM files that "
            f"belong together, with no password: {error}"
        ) from error
    return context
