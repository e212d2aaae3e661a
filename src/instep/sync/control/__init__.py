"""The driver's logic: events and the time in, actions out. No torch, socket, clock or thread."""
