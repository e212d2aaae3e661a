"""A member's process."""

from typing import Any, NoReturn

from instep.hosting.process import Line, Loaded, serve
from instep.sync.control.messages import ToWorker
from instep.sync.desk import Desk
from instep.sync.worker import Worker


def main(raw_orders: Any) -> NoReturn:
    serve(raw_orders, ToWorker, _work)


def _work(loaded: Loaded, line: Line) -> None:
    replica, hello = loaded.replicate()
    desk = Desk(loaded.orders.name, loaded.plan, replica.layout, replica.device, line.send)
    line.greet(hello, desk.receive)
    Worker(replica, hello, loaded.batches, loaded.loader, desk, line.send).run()
