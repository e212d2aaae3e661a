"""The swarm's protocol: events and the time in, messages out. No torch, socket, clock or thread."""
