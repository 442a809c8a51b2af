"""Judges another framework's logits, loss and gradients against the model in float64."""
