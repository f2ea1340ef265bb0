"""MkDocs hooks that bring the examples and the notebooks into the site.

The pages link to them by their paths in the repository, which lie outside `docs/`. On the site an
example becomes a page that shows its source, and a notebook becomes a download.
"""

import pathlib
import re

from mkdocs.structure.files import File

ROOT = pathlib.Path(__file__).parents[1]
LINK = re.compile(r"\]\(\.\./((?:\.\./)*(?:examples|notebooks)/\w+\.(?:py|ipynb))\)")


def on_files(files, config):
    for path in sorted(ROOT.glob("examples/*.py")):
        page = f"# `examples/{path.name}`\n\n````python\n{path.read_text('utf-8')}````\n"
        files.append(File.generated(config, f"examples/{path.stem}.md", content=page))
    for path in sorted(ROOT.glob("notebooks/*.ipynb")):
        files.append(File.generated(config, f"notebooks/{path.name}", abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, **_):
    def within_site(link):
        return f"]({re.sub(r'[.]py$', '.md', link[1])})"

    return LINK.sub(within_site, markdown)
