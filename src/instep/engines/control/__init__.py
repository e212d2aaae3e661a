"""Who trains and when they start again, as pure logic: no torch, socket, clock or thread."""
