"""Fill a template. HTML templates escape every value, so that users' text stays text."""

import base64
from functools import cache
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined, select_autoescape

from bids_ecgcn import __version__
from bids_ecgcn.report import formats
from bids_ecgcn.settings.participant import LONGEST_TR

_FILTERS = (
    *("fixed", "significant", "signed", "percent", "p_value", "p_equals", "interval"),
    *("plain", "counted", "joined", "variable", "variables"),
)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=select_autoescape(["html"]),
        undefined=StrictUndefined,
        lstrip_blocks=True,
        auto_reload=False,
    )
    environment.filters |= {name: getattr(formats, name) for name in _FILTERS}
    environment.globals |= {"version": __version__, "longest_tr": LONGEST_TR}
    return environment


def load_templates(prefix: str) -> None:
    """Compile a page's templates ahead of need."""
    for name in _environment().list_templates(filter_func=lambda name: name.startswith(prefix)):
        _environment().get_template(name)


def render(template: str, **values: Any) -> str:
    return _environment().get_template(template).render(values)


def data_uri(content: bytes, kind: str) -> str:
    """An image that travels inside the page."""
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"
