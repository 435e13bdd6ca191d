"""The commands in the manual's section on systemd. The checks run these very lines."""

import re
from pathlib import Path

DEPLOY = Path(__file__).parents[1]
_SECTION = (DEPLOY.parent / "docs/deploying.md").read_text().partition("\n## systemd\n")[2].partition("\n## ")[0]
_BLOCKS = [block.splitlines() for block in re.findall(r"```sh\n(.*?)```", _SECTION, re.DOTALL)]

(PIP_INSTALL, *SET_UP, ENABLE), [PS] = _BLOCKS[:2]
