"""`reasoning_effort`, as the variables that templates know it by."""

import re
import reprlib
from typing import Any

from qcandle.errors import InputError

SWITCHES = ("enable_thinking", "thinking")
_LEVEL_NAMES = ("reasoning_effort", "thinking_effort", "reasoning_strength")
# For each level, the words to try: the first that the template mentions, or else the last.
_WORDS = {
    "none": ("none", "no_think", "minimal", "low"),
    "minimal": ("minimal", "low"),
    "low": ("low",),
    "medium": ("medium",),
    "high": ("high",),
    "xhigh": ("xhigh", "max", "high"),
    "max": ("max", "xhigh", "high"),
}


def _word_for(effort: str, template: str) -> str:
    # Tool schemas bring words such as "none" and "max" into a template, so only lines about effort count.
    lines = [line for line in template.splitlines() if "effort" in line]
    mentioned = {word for line in lines for word in re.findall(r"""['"](\w+)['"]""", line)}
    if effort == "medium" and "medium" not in mentioned and {"low", "high"} <= mentioned:
        return "high"
    *rare, usual = _WORDS[effort]
    return next((word for word in rare if word in mentioned), usual)


def effort_variables(effort: Any, template: str) -> dict[str, Any]:
    if effort is None:
        return {}
    if not isinstance(effort, str) or effort not in _WORDS:
        raise InputError(f"reasoning_effort is one of {', '.join(_WORDS)}, not {reprlib.repr(effort)}")
    return dict.fromkeys(SWITCHES, effort != "none") | dict.fromkeys(_LEVEL_NAMES, _word_for(effort, template))
