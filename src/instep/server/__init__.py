"""The parameter server strategy. Every module in here is private."""
