"""Exact synchronous training. `docs/architecture.md` follows one step through these files."""
