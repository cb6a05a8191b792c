"""The names of the rules, which are also the keys for silencing them, and what each reports."""

import re
from pathlib import Path

from probe_lsp.errors import OptionError

# A link to docs/rules.md, which a wheel holds as a file.
MANUAL = Path(__file__).with_name("rules.md")

RULES = {
    "nonfinite-forward": "A call in the forward pass made NaN or Inf.",
    "nonfinite-backward": "A call's derivative made NaN or Inf.",
    "nonfinite-input": "NaN or Inf came in with the data.",
    "nonfinite-update": "An update made NaN or Inf in weights, optimizer state or buffers.",
    "compare-call": "A call's inputs agree with the reference run's, and its result or its gradient does not.",
    "compare-inputs": "The data differs from the reference run's.",
    "compare-weights": "Weights or buffers differ from the reference's before any step that was compared.",
    "compare-random": "A random generator's state differs from the reference run's, or a call drew other numbers.",
    "compare-update": "The gradients agree with the reference run's, and the update does not.",
    "compare-settings": "A hyperparameter, a setting or a version differs from the reference run's.",
    "compare-rounding": "The runs differ in their last bits, or rounding has grown until they cannot be compared.",
    "exploding-gradient": "The gradient is far above its usual size, or the layers blow it up from the start.",
    "vanishing-gradient": "The gradient fades layer by layer, and next to nothing reaches the first ones.",
    "no-gradient": "An optimizer holds a trainable parameter that never gets a gradient.",
    "stale-gradient": "An optimizer applies earlier steps' gradients again, since nothing cleared them.",
    "loss-scale-collapse": "A gradient scaler keeps halving its scale, and skips a step each time.",
    "not-optimized": "A parameter gets gradients, but no optimizer holds it.",
    "no-update": "An optimizer's parameters get gradients, but it does not move them.",
    "lost-update": "Updates are too small for the weights' dtype, and round away.",
    "large-update": "Updates are as large as the weights, and make the loss worse.",
    "dead-layer": "An activation is off for every sample, in nearly all of its units.",
    "saturated-layer": "An activation is stuck at its limits, where it has no slope.",
    "underflow": "Most of a tensor, or of its gradient, is flushed to zero.",
    "overflow-forecast": "A float16 activation is growing, and will soon overflow.",
    "growing-logits": "Attention logits are growing without bound.",
    "broadcast": "A column is broadcast against a row on the way to the loss.",
    "loss-spike": "The loss of one step is far above the recent ones.",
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


def explanation(rule: str) -> str:
    """The rule's entry in the manual, or else its family's, as Markdown."""
    if rule not in RULES:
        raise OptionError(f"there is no rule {rule!r}: `probe explain` lists them")
    entries = dict(re.findall(r"^### (\S+)\n(.*?)(?=^##|\Z)", MANUAL.read_text(encoding="utf-8"), re.M | re.S))
    entry = entries.get(rule) or f"{RULES[rule]}\n" + entries[f"{rule.partition('-')[0]}-*"]
    return f"### {rule}\n\n{entry.strip()}\n"
