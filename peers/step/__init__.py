"""A whole training step, or generation, with rowfuse and with its rivals."""
