"""The link that carries messages, and the groups that carry tensors."""
