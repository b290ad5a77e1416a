"""A linear layer fused with what reads its logits, a chunk of tokens at a time."""
