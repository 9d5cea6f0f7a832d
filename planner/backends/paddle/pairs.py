"""Make a gloo process group of two ranks, without any third.

Paddle 3.3 has the members of every gloo group post their addresses in its store under the same
keys, "0" and "1". A rank then often reads the address of an earlier group, and fails to connect. So
the lower rank opens a new store for the pair, just until the two have met.
"""

from __future__ import annotations

import socket
from typing import Any

from planner.extras import load

FIRST_GROUP_ID = 2**30  # Paddle counts its own groups up from 0, and an id is a C int
MOST_RANKS = 2**15
PADDLE_ERRORS = (RuntimeError, OSError, ValueError)  # what its C++ errors become in Python
_PORT_TRIES = 5


def pair_group(own: int, peer: int, world: int, is_second: bool) -> Any:
    """Return a new group, in which the lower of two global ranks is 0. The peer does the same.

    A pair may have two groups, and `is_second` tells them apart.
    """
    core = load("paddle.base.core")
    low, high = sorted((own, peer))
    number = FIRST_GROUP_ID + (high * world + low if is_second else low * world + high)
    global_store, key = core.create_or_get_global_tcp_store(), f"reshard-planner/{number}"
    if own == low:
        global_store.wait(f"{key}/waiting")
        server, port = _new_store(core)
        host = load("paddle.distributed").ParallelEnv().current_endpoint.rpartition(":")[0]
        global_store.set(key, f"{host or socket.gethostname()}:{port}")
    else:
        global_store.set(f"{key}/waiting", "yes")
    host, _, port_text = global_store.get(key).decode().rpartition(":")
    store = core.TCPStore(host, int(port_text), False, 0)
    group = core.ProcessGroupGloo.create(store, int(own == high), 2, number)
    group.barrier().wait()
    if own == low:
        del server  # only now, as the peer may have been reading from it
    return group


def _new_store(core: Any) -> tuple[Any, int]:
    """Return a store that listens on a free port, and that port. Paddle cannot choose one."""
    for tries_left in reversed(range(_PORT_TRIES)):
        with socket.socket() as probe:
            probe.bind(("", 0))
            port = probe.getsockname()[1]
        try:
            return core.TCPStore("127.0.0.1", port, True, 0), port
        except PADDLE_ERRORS:  # another process took it in between
            if not tries_left:
                raise
    raise AssertionError("the last try returns or raises")
