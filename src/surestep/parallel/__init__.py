"""Process groups, sharded tensors, and norms across shards."""
