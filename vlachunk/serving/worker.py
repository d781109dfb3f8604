"""The worker process: it builds a policy and serves it over its standard streams."""

import json
import sys
from pkgutil import resolve_name

from vlachunk.control.answering import serve
from vlachunk.control.background import never_preempt
from vlachunk.control.boundary import wrap
from vlachunk.control.messages import Failure, as_vlachunk_error
from vlachunk.serving.children import connect_to_parent


def main(factory: str, arguments: str) -> None:
    never_preempt()
    messages, reply = connect_to_parent()
    try:
        policy = wrap(resolve_name(factory)(**json.loads(arguments)))
    except Exception as error:
        reply(Failure(None, as_vlachunk_error(error)))
    else:
        serve(policy, messages, reply)


if __name__ == "__main__":
    main(*sys.argv[1:])
