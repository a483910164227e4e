import os
import re
from pathlib import Path
from typing import get_args
from urllib.parse import unquote, urlsplit

from tests.support.format_table import page
from toolcall_proxy.config import OPTIONS
from toolcall_proxy.core.events import Cause, RepairKind

NOT_OURS = re.compile(r"\..*|build|dist|node_modules|venv")


def test_the_table_of_formats_is_current():
    assert Path("docs/formats.md").read_text(encoding="utf-8") == page(), "run `make docs`"


def test_every_setting_repair_and_cause_is_documented():
    docs = "".join(file.read_text(encoding="utf-8") for file in Path("docs").glob("*.md"))
    names = [*(option.flag for option in OPTIONS.values()), *get_args(RepairKind), *get_args(Cause)]
    assert [name for name in names if f"`{name}`" not in docs] == []


def markdown_files():
    for folder, subfolders, names in os.walk("."):
        subfolders[:] = [name for name in subfolders if name == ".github" or not NOT_OURS.fullmatch(name)]
        yield from (Path(folder, name) for name in names if name.endswith(".md"))


def outside_code_blocks(doc):
    return re.sub(r"(?ms)^ *(`{3,}).*?^ *\1$", "", doc.read_text(encoding="utf-8"))


def anchors(doc):
    """The anchors that GitHub gives the headings. A repeated heading gets a number."""
    headings = re.findall(r"(?m)^#+ (.*)", outside_code_blocks(doc))
    slugs = [re.sub(r"\]\(.*?\)|[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{slug}-{earlier}" if (earlier := slugs[:i].count(slug)) else slug for i, slug in enumerate(slugs)}


def broken_links(doc):
    """The links and images whose file or heading is missing. Links to other sites are not followed."""
    prose = re.sub(r"(`+).+?\1", "", outside_code_blocks(doc))
    for link in re.findall(r"""(?m)(?:\]\(|\b(?:src|href)="|^\[[^]^]+\]: +)([^\s)"]+)""", prose):
        url = urlsplit(link)
        target = doc.parent / unquote(url.path) if url.path else doc
        if not url.scheme and not (target.exists() and (not url.fragment or url.fragment in anchors(target))):
            yield link


def test_every_link_in_every_markdown_file_leads_somewhere():
    docs = [*markdown_files()]
    assert {Path("README.md"), Path("docs/internals/development.md"), Path(".github/CONTRIBUTING.md")} <= set(docs)
    assert [(str(doc), link) for doc in docs for link in broken_links(doc)] == []


def test_the_link_check_finds_each_kind_of_broken_link(tmp_path):
    (doc := tmp_path / "page.md").write_text(
        "# A `--flag`, twice\n# A `--flag`, twice\n```sh\n# comment\n[code](gone.md)\n```\n`f[0](x)`\n"
        "[a](#a---flag-twice) [b](page.md#a---flag-twice-1) [c](https://example.com/#x)\n"
        '[d](#comment) [e](missing.md "title") <img src="missing.png">\n[f]: page.md#nowhere\n'
    )
    assert [*broken_links(doc)] == ["#comment", "missing.md", "missing.png", "page.md#nowhere"]
