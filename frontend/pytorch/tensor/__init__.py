"""ShardedTensor, and what runs on one outside a compiled function."""
