"""The dark and the light theme, and what the named colours look like in each."""

from rich.terminal_theme import TerminalTheme
from textual.color import Color
from textual.theme import Theme

DARK = Theme("probe-dark", "#6cb6ff", foreground="#d7dde4", background="#14181d", surface="#1b2128", panel="#252d37")
LIGHT = Theme(
    "probe-light", "#0a5fc4", foreground="#20262e", background="#ffffff", surface="#f3f5f7", panel="#e3e8ed", dark=False
)
# From low to high. Brightness rises all the way, so it reads in grey too, and with any colour vision.
HEAT = ("#3b2a72", "#3f4a8f", "#35689a", "#2a859a", "#27a08c", "#48b974", "#8ccf4f", "#e6e33a")
HEAT_WITHOUT_COLOUR = "▁▂▃▄▅▆▇█"


def _palette(theme: Theme, colours: str) -> TerminalTheme:
    """Black (as it is when bright), red, green, yellow, blue, magenta, cyan and white."""
    background, foreground, *named = (
        Color.parse(each or "").rgb for each in (theme.background, theme.foreground, *colours.split())
    )
    return TerminalTheme(background, foreground, named, named)


DARK_PALETTE = _palette(DARK, "#8793a1 #ff6b68 #62cf7c #e8b94a #6cb6ff #d2a0f5 #56cdd6 #d7dde4")
LIGHT_PALETTE = _palette(LIGHT, "#626d7a #c9202b #16793a #946200 #0a5fc4 #8340c9 #0b7680 #20262e")
