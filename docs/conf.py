"""How Sphinx builds the manual. Neither the build nor the pages use a network."""

import sys
from pathlib import Path

from bids_ecgcn import __version__
from bids_ecgcn.store.schema import OTHERS, sections

sys.path.append(str(Path(__file__).parent))  # For excerpts.py

project = "bids_ecgcn"
release = __version__

extensions = [
    "myst_parser",
    "sphinx.ext.autodoc",
    "sphinx.ext.napoleon",
    "sphinx-mathjax-offline",
    "sphinx_copybutton",
    "excerpts",
]
myst_enable_extensions = ["dollarmath"]
myst_heading_anchors = 3
smartquotes = False  # It would turn an option's two hyphens into a dash
highlight_language = "text"

default_role = "code"  # Docstrings put names between single backquotes
add_module_names = False
autodoc_typehints = "none"
autodoc_default_options = {
    "members": True,
    # Methods of the package's own base classes, but not those of scikit-learn's
    "inherited-members": "BaseEstimator, BaseException, ClassifierMixin, _MetadataRequester",
}
napoleon_google_docstring = False
napoleon_custom_sections = [("Attributes", "params_style")]
strip_signature_backslash = True  # Keeps the underscore that ends a fitted attribute's name
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"bids_ecgcn {release}"
html_static_path = ["style.css"]
html_css_files = ["style.css"]
html_show_copyright = False
copybutton_exclude = ".linenos, .gp, .go"  # Copy commands without their prompt and output

SHARED_COLUMNS = {"everywhere": "Columns of many tables", "identify": "Columns of identification"}


def tables_and_columns() -> str:
    """The descriptions that the sidecars are written from, as Markdown."""
    lines = []
    for name, section in sections().items():
        lines += [f"## {SHARED_COLUMNS.get(name, name)}", section.get("Description", "")]
        if "Like" in section:
            lines.append(f"It also has the columns of `{section['Like']}`.")
        for column, entry in section.items():
            if not column[0].isupper():  # As in BIDS, capitals mark keys of the whole file
                meaning = entry if isinstance(entry, str) else entry["Description"]
                label = "Any other column" if column == OTHERS else f"`{column}`"
                lines.append(f"- {label}: {meaning}".replace("<", r"\<"))
        lines.append("")
    return "\n".join(lines)


def add_columns(app, page, source):
    if page == "columns":
        source[0] += "\n" + tables_and_columns()


def skip_setters(app, what, name, member, skip, options):
    """scikit-learn gives every estimator methods such as `set_output`, which link to its manual."""
    return True if name.startswith("set_") else None


def setup(app):
    app.connect("source-read", add_columns)
    app.connect("autodoc-skip-member", skip_setters)
