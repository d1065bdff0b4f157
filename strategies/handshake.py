"""Asking Flower's clients for their ids, since Flower's own ids change from run to run."""

import logging
import time
from concurrent.futures import ThreadPoolExecutor

from flwr.common import GetPropertiesIns, Properties
from flwr.server import ClientManager
from flwr.server.client_proxy import ClientProxy

from clients.protocol import CLIENT_ID, EXAMPLES

_log = logging.getLogger(__name__)


def meet_clients(manager: ClientManager, count: int) -> tuple[list[ClientProxy], list[int] | None]:
    """Wait for `count` clients. Returns them in id order, with their sizes if all state one."""
    # Inside a ServerApp, `wait_for` sleeps five seconds whatever happens.
    while manager.num_available() < count:
        time.sleep(0.02)
    proxies = sorted(manager.all().values(), key=lambda proxy: proxy.cid)
    with ThreadPoolExecutor() as pool:
        answers = list(pool.map(_ask, proxies))
    if not any(CLIENT_ID in answer for answer in answers):
        _log.warning("The clients state no %s property, so this run is not repeatable.", CLIENT_ID)
        return proxies[:count], None
    ids = [int(answer.get(CLIENT_ID, -1)) for answer in answers]
    if sorted(ids) != list(range(count)):
        raise ValueError(f"expected each id from 0 to {count - 1} once, but met {sorted(ids)}")
    order = sorted(range(count), key=ids.__getitem__)
    sizes = [int(answers[i].get(EXAMPLES, 0)) for i in order]
    return [proxies[i] for i in order], sizes if all(sizes) else None


def _ask(proxy: ClientProxy) -> Properties:
    return proxy.get_properties(GetPropertiesIns({}), timeout=None, group_id=0).properties
