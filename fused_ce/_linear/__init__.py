"""Losses from hidden states, which never hold all the logits."""
