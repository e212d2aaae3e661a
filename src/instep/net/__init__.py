"""Links that carry messages, the hosts that they join, and the groups that carry tensors."""
