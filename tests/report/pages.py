"""Read a written page as a browser would, and change the tables that it is drawn from."""

import base64
import io
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from bids_ecgcn.core.tables import read_json, read_table, write_json, write_table

VOID = {"meta", "br", "link", "img", "input", "source"}
# Markup for HTML, Markdown, matplotlib and the shell, as a label might hold it.
ODD = "<b id=odd>_a$x^$&'\"[l](u) 病"


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.builder = ElementTree.TreeBuilder()
        self.source = path.read_text(encoding="utf-8")
        self.feed(self.source)
        self.root = self.builder.close()

    def handle_starttag(self, tag, attrs):
        self.builder.start(tag, {name: value or "" for name, value in attrs})
        if tag in VOID:
            self.builder.end(tag)

    def handle_endtag(self, tag):
        assert self.builder.end(tag).tag == tag

    def handle_data(self, data):
        self.builder.data(data)

    def find(self, name):
        return self.root.find(f".//*[@id='{name}']")

    def text(self, name=None):
        return words(self.root.find("body/div/main") if name is None else self.find(name))

    def rows(self, name):
        table = self.find(name)
        titles = [words(each) for each in table.iter("th")]
        return [dict(zip(titles, map(words, row), strict=True)) for row in table.find("tbody")]

    def image(self, alt):
        (found,) = [each for each in self.root.iter("img") if each.get("alt").startswith(alt)]
        content = base64.b64decode(found.get("src").partition(",")[2])
        return np.array(Image.open(io.BytesIO(content)).convert("RGBA")).astype(int)


def words(element):
    return " ".join(" ".join(element.itertext()).split())


def svg_texts(path):
    return [words(each) for each in ElementTree.parse(path).iterfind(".//{*}text")]


def result(out, name):
    return read_table(out / "group" / "main" / f"{name}.tsv")


def rewrite(out, name, table):
    write_table(out / "group" / "main" / f"{name}.tsv", table, {})


def amend(out, name, model, **values):
    table = result(out, name)
    for column, value in values.items():
        table[column] = [
            value if row["model"] == model else row[column] for _, row in table.iterrows()
        ]
    rewrite(out, name, table)


def amend_settings(out, **sections):
    path = out / "group" / "main" / "settings.json"
    record = read_json(path)
    write_json(path, record | {name: record[name] | values for name, values in sections.items()})
