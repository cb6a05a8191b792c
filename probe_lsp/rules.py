"""The names of the rules, which are also the keys for silencing them, and what each reports."""

RULES = {
    "nonfinite-forward": "A call in the forward pass made NaN or Inf.",
    "nonfinite-backward": "A call's derivative made NaN or Inf.",
    "nonfinite-input": "NaN or Inf came in with the data.",
    "nonfinite-update": "An update made NaN or Inf in weights, optimizer state or buffers.",
    "replica-drift": "The replicas of a DistributedDataParallel model no longer have the same weights.",
    "precision-cancellation": "Nearly equal numbers were subtracted, and what is left is mostly rounding error.",
    "precision-underflow": "Values were too small for their dtype, and became zero or lost their digits.",
    "precision-overflow": "Values were too large for their dtype, and a later call turned the Inf into a wrong number.",
    "precision-cast": "Values were cast or rounded to a dtype with fewer bits than a later call needs.",
    "precision-accumulation": "A sum was kept in a dtype that rounds its terms away.",
    "precision-ill-conditioned": "A call magnifies the rounding of its inputs until it spoils the result.",
    "precision-kernel": "A kernel's result differs from that of another precision, device or layout.",
    "precision-nondeterministic": "A call gave different results for the same inputs.",
}
