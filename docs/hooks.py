"""MkDocs hooks that add the programs in ``examples/`` to the site.

Pages link to an example by its path in the repository, so that the link also works in a clone.
"""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

EXAMPLES = Path(__file__).parents[1] / "examples"


def on_files(files: Files, config: MkDocsConfig) -> None:
    for path in sorted(EXAMPLES.glob("*.py")):
        page = f"# {path.name}\n\n````python\n{path.read_text()}````\n"
        files.append(File.generated(config, f"examples/{path.stem}.md", content=page))
    for path in sorted(EXAMPLES.glob("*.ipynb")):
        files.append(File.generated(config, f"examples/{path.name}", abs_src_path=str(path)))


def on_page_markdown(markdown: str, **_: object) -> str:
    markdown = re.sub(r"\.\./(examples/\w+)\.py\)", r"\1.md)", markdown)
    return re.sub(r"\.\./(examples/\w+\.ipynb)\)", r"\1)", markdown)
