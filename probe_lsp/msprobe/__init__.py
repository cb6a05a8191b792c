"""msprobe's PyTorch API, on probe's own options: `from probe_lsp.msprobe import PrecisionDebugger`."""

from probe_lsp.msprobe.debugger import PrecisionDebugger, module_dump, module_dump_end
from probe_lsp.msprobe.seeding import seed_all

__all__ = ["PrecisionDebugger", "module_dump", "module_dump_end", "seed_all"]
