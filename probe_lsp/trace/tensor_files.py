"""Finding a finding's safetensors file, and the recipe in it, without loading a tensor."""

import math
from pathlib import Path

from safetensors import SafetensorError, safe_open

from probe_lsp.errors import TraceError
from probe_lsp.trace import layout
from probe_lsp.trace.calls import Recipe
from probe_lsp.trace.records import Finding

LARGEST_FILE = 128 << 20


def saved_recipe(run: Path, finding: Finding) -> tuple[Recipe, Path] | None:
    """None if the finding has no such file, or one without a recipe."""
    if finding.tensors is None:
        return None
    path = run / finding.tensors
    # The trace chooses the name, and may have come with links in it.
    if "\0" in finding.tensors or path.suffix != ".safetensors" or path.resolve().parent.parent != run.resolve():
        raise TraceError(f"finding {finding.id} names a file that is not one of the run's: {finding.tensors}")
    layout.check_file(path, LARGEST_FILE)
    try:
        with safe_open(path, "numpy") as file:
            recipe = Recipe.from_metadata(file.metadata())
            for each in recipe.inputs if recipe else ():
                for key in (each.key or "", *filter(None, [each.exact_key])):
                    stored = math.prod(file.get_slice(key).get_shape())
                    if stored != math.prod(each.shape) * (1 + ("complex" in each.dtype)):
                        raise ValueError(f"{key} has another shape than its recipe says")
    except (SafetensorError, ValueError, RecursionError) as error:
        raise TraceError(f"{path} is damaged: {error}") from error
    return (recipe, path) if recipe else None
