"""Pictures with captions, as people store them. Nothing in here needs torch."""
