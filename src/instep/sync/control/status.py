"""What the leading host answers to `instep status`. `docs/machines.md` lists the keys."""

from typing import Any

from instep.hosting.ledger import Ledger
from instep.net.membership import Membership
from instep.sync.control.office import Office
from instep.sync.control.setup import HERE, Setup

_RECENT_STEPS = 20


def describe_run(
    setup: Setup, membership: Membership, office: Office | None, ledger: Ledger
) -> dict[str, Any]:
    recent = ledger.latest(_RECENT_STEPS)
    seconds = sum(record.get("seconds", 0) for record in recent)
    samples = sum(record.get("samples", 0) for record in recent)
    hosts = {HERE: membership.me, **membership.followers}
    driver = office.driver if office else None
    members = []
    for name, member in driver.roster.members.items() if office and driver else ():
        done = sum(r.get("members", {}).get(name, {}).get("samples", 0) for r in recent)
        members.append(
            {
                "name": name,
                "host": hosts[office.links[name]].name if office else None,
                "state": "training" if member.has_state else "joining",
                "share": done / samples if samples else 0.0,
                "arithmetic": member.profile.arithmetic,
            }
        )
    return {
        "state": "running",
        "strategy": "sync",
        "step": ledger.mark[0],
        "steps": setup.facts.plan.steps,
        "loss": recent[0].get("loss") if recent else None,
        "samples_per_second": samples / seconds if seconds else None,
        "exact": not (driver and driver.progress.mixed),
        "transport": driver.roster.transport if driver else None,
        "threads": setup.threads,
        "timeout": setup.timeout,
        "driver": membership.me.name,
        "hosts": [
            {"name": peer.name, "pid": peer.pid, "address": next(iter(peer.addresses), None)}
            for peer in hosts.values()
        ],
        "members": members,
    }
