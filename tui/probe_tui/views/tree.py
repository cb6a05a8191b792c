"""What the two views of the tree share: its rows' names, folding and unfolding."""

from probe_lsp.analysis.browsing.anomalies import Anomalies
from probe_lsp.analysis.browsing.branches import Branch
from probe_lsp.analysis.browsing.moment import Item, Moment
from probe_lsp.analysis.browsing.outline import Calls, Keys, Outline
from probe_lsp.analysis.history import op_name
from probe_tui.lines import FAINT, Line, sign_of
from probe_tui.plot import NOT_FINITE

DEEPEST_INDENT = 10


class Tree:
    def __init__(self, calls: Calls) -> None:
        self.calls = calls
        self._unfolded: set[int] = set()
        self._is_touched = False

    def outline(self, moment: Moment, rows: int, keys: Keys | None = None) -> Outline:
        """Until the user folds anything, as much is unfolded as fills about so many rows."""
        if not self._is_touched:
            self._unfolded = Outline(moment, set(), None, self.calls).filling(rows, self.calls == "none")
        self._outline = Outline(moment, self._unfolded, keys, self.calls)
        return self._outline

    def is_unfolded(self, item: Item) -> bool:
        return isinstance(item, Branch) and item.index in self._unfolded and self._outline.size_of(item) > 0

    def toggle(self, item: Item | None) -> None:
        if isinstance(item, Branch):
            self._unfolded ^= {item.index}
            self._is_touched = True

    def reveal(self, item: Item, moment: Moment) -> None:
        owner = moment.owner(item)
        if owner is not item and owner.children:
            self.calls = "all"
        self._unfolded.update(each.index for each in (owner, *owner.ancestors()) if each is not item)
        self._is_touched = True

    def row_of(self, item: Item, moment: Moment) -> int:
        """Or that of the folded branch that holds it."""
        owner = moment.owner(item)
        folded = [each for each in (owner, *owner.ancestors()) if each is not item and each.index not in self._unfolded]
        return self._outline.row_of(folded[-1] if folded else item)

    def label(self, item: Item, moment: Moment, anomalies: Anomalies, level: int = 1) -> Line:
        owner, finding = moment.owner(item), anomalies.worst.get(item)
        sign = NOT_FINITE if finding is None and item in anomalies.with_origins else sign_of(finding)
        indent = " " + " " * level * min(owner.depth + (owner is not item), DEEPEST_INDENT)
        if isinstance(item, Branch):
            arrow = "▾ " if self.is_unfolded(item) else "▸ " if self._outline.size_of(item) else "  "
            kind = f" {item.kind}" * (item.kind != item.name)
            return [sign, (indent + arrow, FAINT), (item.name, "bold" if item.module else "bold cyan"), (kind, FAINT)]
        if parameter := moment.parameters.get(item):
            return [sign, (indent + "  ", ""), (parameter[0].name.removeprefix(f"{owner.path}."), "magenta")]
        op = moment.placement.nodes[item].op
        return [sign, (indent + "  ", ""), (op_name(op), FAINT if op.endswith(">") else "")]
