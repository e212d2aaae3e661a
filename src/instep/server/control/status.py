"""What the leading host answers to `instep status`. `docs/machines.md` lists the keys."""

import dataclasses
from typing import Any

from instep.hosting.ledger import Ledger
from instep.hosting.news import SERVER, role_of
from instep.hosting.rules import HERE
from instep.hosting.status import RECENT_STEPS, describe, share_of
from instep.net.membership import Membership
from instep.server.control.driver import Driver
from instep.server.control.setup import Setup


def describe_run(
    setup: Setup, membership: Membership, driver: Driver | None, ledger: Ledger
) -> dict[str, Any]:
    hosts, members = {HERE: membership.me, **membership.followers}, []
    holders, recent = driver.fleet.holders if driver else [], ledger.latest(RECENT_STEPS)
    shards = {name: shard for shard, names in enumerate(holders) for name in names}
    for name, (link, profile) in driver.members.items() if driver else ():
        member: dict[str, Any] = {"name": name, "host": hosts[link].name, "state": "training"}
        if role_of(name) == SERVER:
            member |= {"state": "serving" if name in shards else "spare", "shard": shards.get(name)}
        members.append(member | {"share": share_of(name, recent), "arithmetic": profile.arithmetic})
    return describe(setup.facts, membership, ledger.mark[0], recent) | {
        "strategy": "server",
        "settings": dataclasses.asdict(setup.settings),
        "threads": setup.threads,
        "timeout": setup.timeout,
        "members": members,
    }
