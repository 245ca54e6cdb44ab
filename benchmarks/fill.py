"""Runs a command, and puts the tables that it prints between a page's markers.

python benchmarks/fill.py PAGE NAME COMMAND...

The markers are <!-- NAME --> and <!-- end -->
"""

import re
import subprocess
import sys
from pathlib import Path


def main() -> None:
    page, name, *command = sys.argv[1:]
    marked = re.compile(rf"(<!-- {re.escape(name)} -->\n).*?(<!-- end -->)", re.DOTALL)
    if not marked.search(Path(page).read_text(encoding="utf-8")):
        raise SystemExit(f"{page} has no <!-- {name} -->")
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    tables = "\n".join(line for line in printed.splitlines() if line[:1] in ("|", "")).strip()
    print(tables)
    text = marked.sub(
        lambda at: f"{at[1]}{tables}\n{at[2]}", Path(page).read_text(encoding="utf-8")
    )
    Path(page).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
