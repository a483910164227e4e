import re
from pathlib import Path
from typing import get_args

from tests.support.format_table import page
from toolcall_proxy.config import OPTIONS
from toolcall_proxy.core.events import Cause, RepairKind


def test_the_table_of_formats_is_current():
    assert Path("docs/formats.md").read_text(encoding="utf-8") == page(), "run `make docs`"


def test_every_setting_repair_and_cause_is_documented():
    docs = "".join(file.read_text(encoding="utf-8") for file in Path("docs").glob("*.md"))
    names = [*(option.flag for option in OPTIONS.values()), *get_args(RepairKind), *get_args(Cause)]
    assert [name for name in names if f"`{name}`" not in docs] == []


def test_every_link_between_the_docs_leads_somewhere():
    def anchors(doc):
        headings = re.findall(r"^#+ (.*)", doc.read_text(encoding="utf-8"), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}

    broken = []
    for doc in [Path("README.md"), Path("CHANGELOG.md"), *Path("docs").glob("*.md")]:
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", doc.read_text(encoding="utf-8")):
            target = doc.parent / file if file else doc
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append((doc.name, file, anchor))
    assert broken == []
