"""Serve a policy to many robots over a WebSocket. openpi's clients connect unchanged."""

import logging
import os
import signal
import sys
from argparse import ArgumentParser, Namespace
from contextlib import closing

from vlachunk.cli.arguments import FOLDER_HELP, POLICY_FLAGS, add_flags, given, user_path, whole_number
from vlachunk.errors import InputError
from vlachunk.progress import stage

_LIMITS = {
    "max-batch": (1, 1024, None, "the most requests in one pass (default: from 1 to 16, by policy)"),
    "max-queue": (0, 100_000, 64, "the most requests that may wait (default: 64)"),
    "max-connections": (1, 100_000, 128, "the most clients at once (default: 128)"),
    "max-message-mb": (1, 1024, 32, "the largest message (default: 32)"),
}


def add_arguments(parser: ArgumentParser) -> None:
    add_flags(parser, *POLICY_FLAGS, policy=FOLDER_HELP)
    add = parser.add_argument
    add("--host", default="127.0.0.1", help="the address to listen on; any but the default needs a key")
    add(
        "--port",
        type=whole_number(0, 65_535),
        default=8000,
        help="the port, or 0 for a free one (default: 8000)",
    )
    meaning = "the number of inference threads (default: all cores; for a small policy, all but one)"
    add("--threads", type=whole_number(1, 1024), help=meaning)
    add("--seed", type=whole_number(0, 2**32), help="seed each episode's nth request with this plus n")
    add_flags(parser, rename_map="a map from an openpi client's keys to the policy's")
    add_flags(parser, task="the instruction for an openpi client that sends no prompt")
    add = parser.add_argument_group("access").add_argument
    add(
        "--api-key-file",
        type=user_path,
        metavar="FILE",
        help="a file with the key (default: $VLACHUNK_API_KEY)",
    )
    add("--no-api-key", action="store_true", help="accept every client that can reach the port")
    add("--tls-cert", type=user_path, metavar="PEM", help="the certificate for serving wss://")
    add("--tls-key", type=user_path, metavar="PEM", help="the private key of that certificate")
    add = parser.add_argument_group("limits").add_argument
    for name, (lowest, highest, default, meaning) in _LIMITS.items():
        add(f"--{name}", type=whole_number(lowest, highest), default=default, metavar="N", help=meaning)


def run(options: Namespace) -> None:
    from vlachunk.policies.loading import LoadedPolicy
    from vlachunk.policies.options import Options
    from vlachunk.remote.connection import read_key
    from vlachunk.remote.openpi import OpenpiReader
    from vlachunk.serving.scheduler import load_for_serving
    from vlachunk.serving.server import Server, ServerSettings, tls_context

    logging.basicConfig(format="%(message)s")
    if options.no_api_key and options.api_key_file:
        raise InputError("Give --api-key-file or --no-api-key, not both.")
    settings = ServerSettings(
        **given(ServerSettings, options),
        key=None if options.no_api_key else read_key(options.api_key_file),
        allows_no_key=options.no_api_key,
        tls=tls_context(options.tls_cert, options.tls_key),
        max_message_bytes=options.max_message_mb * 2**20,
    )
    with closing(Server(settings)) as server:
        policy = LoadedPolicy(options.policy, Options(**given(Options, options)))
        OpenpiReader(policy.spec, settings.rename_map, settings.task)  # a mistake shows before the long load
        print(policy.description, flush=True)
        with stage("Loading the policy"):
            _set_threads(options.threads, policy.is_large)
            served = load_for_serving(policy, options.max_batch)

        def finish(*_: object) -> None:
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_DFL)  # a second one ends it at once
            server.stop()

        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, finish)
        access = "with a key" if settings.key else "with no key"
        server.run(served, lambda: print(f"Serving at {server.url} {access}", flush=True))


def _set_threads(count: int | None, is_large: bool) -> None:
    """Set OMP_NUM_THREADS, which our ONNX graphs read, and torch's threads if it is already imported."""
    from vlachunk.remote.process import inference_threads

    if count or "OMP_NUM_THREADS" not in os.environ:
        count = count or inference_threads(is_large)
        os.environ["OMP_NUM_THREADS"] = str(count)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(count)
