"""A Fusion as text, as JSON, and as a cache key."""
