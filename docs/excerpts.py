"""Excerpts in the search's results, also where the manual is opened from a disk.

Sphinx fetches each page to quote from it, and browsers refuse that for local files. So the search
page gets a script that holds every page's text, and answers in the place of `fetch`.
"""

import json
from pathlib import Path

from bs4 import BeautifulSoup

SCRIPT = "excerpts.js"


def add_script(app, page, template, context, doctree):
    if page == "search":
        app.add_js_file(SCRIPT)


def write_script(app, error):
    if error:
        return
    folder = Path(app.outdir)
    pages = {}
    for name in app.env.found_docs:
        page = BeautifulSoup((folder / f"{name}.html").read_bytes(), "html.parser")
        pages[f"{name}.html"] = str(page.select_one('[role="main"]'))
    answer = 'window.fetch = async address => new Response(pages[address.split("/").at(-1)]);'
    script = f"{{ const pages = {json.dumps(pages, sort_keys=True)}; {answer} }}"
    (folder / "_static" / SCRIPT).write_text(script, "utf-8")


def setup(app):
    app.connect("html-page-context", add_script)
    app.connect("build-finished", write_script)
