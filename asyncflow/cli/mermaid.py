"""A machine's declared states as a Mermaid flowchart."""

import re

from asyncflow.core.names import INPUT
from asyncflow.core.records import Declared
from asyncflow.inspection.text import one_line

# Labels are read as Markdown and HTML, and some phrases are keywords even within quotes. Entity codes are inert.
_RISKY = re.compile(r"[\W_]")
_WITHIN_A_WORD = re.compile(r"(?<=[^\W_])#95;(?=[^\W_])")


def _label(name: str) -> str:
    return _WITHIN_A_WORD.sub("_", _RISKY.sub(lambda found: f"#{ord(found[0])};", one_line(name)))


def flowchart(declared: Declared) -> str:
    """States are boxes, and the input and other events are rounded. Nodes are numbered, as a name may be a keyword."""
    graph = dict(declared.states)
    names = dict.fromkeys([need for needs in graph.values() for need in needs if need not in graph] + list(graph))
    ids = {name: f"n{number}" for number, name in enumerate(names)}
    lines = ["flowchart LR"]
    for name, id in ids.items():
        label = "input" if name == INPUT else _label(name)
        lines.append(f'{id}["{label}"]' if name in graph else f'{id}(["{label}"])')
    lines += [f"{ids[need]} --> {ids[name]}" for name, needs in graph.items() for need in dict.fromkeys(needs)]
    return "\n    ".join(lines)
