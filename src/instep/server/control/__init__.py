"""The driver and the hosts of a parameter server, as pure logic."""
