"""Calls on `DTensor`s: each rank runs the kernels on its own shard.

Importing this does not import `torch.distributed.tensor`. Whoever has made a `DTensor` has.
"""
