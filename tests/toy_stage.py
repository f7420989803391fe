"""The stage that CONTRIBUTING.md shows, and what a run of it must give."""

import re
from pathlib import Path

[SOURCE] = re.findall(r"```python\n(.*?)```", (Path(__file__).parents[1] / "CONTRIBUTING.md").read_text(), re.DOTALL)
PROMPTS = '{"prompt": "one two three"}\n{"prompt": "four five six"}\n'
SECTIONS = {"prepare": {"heldout_fraction": 0}, "words": {"min_length": 4}}
REPORTED = re.compile(r"<td>words</td>.*>3 words<")
