"""The ops that run as calls to torch's libraries."""
