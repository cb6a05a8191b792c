"""The names of the rules, which are also the keys for silencing them, and what each reports."""

RULES = {
    "nonfinite-forward": "A call in the forward pass made NaN or Inf.",
    "nonfinite-backward": "A call's derivative made NaN or Inf.",
    "nonfinite-input": "NaN or Inf came in with the data.",
    "nonfinite-update": "An update made NaN or Inf in weights, optimizer state or buffers.",
}
