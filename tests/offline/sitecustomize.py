"""On the path of every process that a test starts, as pytest-socket guards only pytest's own."""

import sys


def refuse_other_hosts(event, arguments):
    address = arguments[1] if event == "socket.connect" else None
    if isinstance(address, tuple) and not address[0].startswith(("127.", "::1", "localhost")):
        raise OSError(f"tests may not connect to {address[0]}")


sys.addaudithook(refuse_other_hosts)
