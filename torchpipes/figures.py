"""A matplotlib figure that needs no pyplot and shows in any notebook. Import it only to draw."""

import io

from torchpipes.errors import needs_extra

with needs_extra("plot"):
    import matplotlib.figure

BLUE, ORANGE, GREY = "#2f6fb0", "#d9822b", "#8a8f98"


class Figure(matplotlib.figure.Figure):
    """Save it with `savefig("name.svg")` or `savefig("name.png")`."""

    def _repr_svg_(self) -> str:
        text = io.StringIO()
        self.savefig(text, format="svg")
        return text.getvalue()


def literal(text: object) -> str:
    """Text that matplotlib shows as it is, and does not read as a formula."""
    return str(text).replace("$", r"\$")
