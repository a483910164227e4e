"""Prints docs/formats.md, which `make docs` saves."""

from tests.support.parsing import CATALOGUE

INTRODUCTION = """\
# Formats

<!-- Written by `make docs` from proxy/toolcall_proxy/formats/builtin/. -->

`--tool-call-parser` takes any name below; case, `-` and `_` do not matter. The default, `auto`,
[detects the format](prompts.md#detection). To add one, write a [format file](format-files.md).

"Checked against" says what stands behind a format:

- **fixtures**: the public [canitoolcall fixtures](parsing.md#conformance) of its family.
- **template**: calls written by a published chat template for one of its models. No model's output was seen.
- **example**: only its examples, which follow the markers that other servers' parsers read, or a template's instructions.

That evidence is for a row's syntax, and for at least one of its models. Further names are those under which vLLM or SGLang
reads the same markers. The [repairs](parsing.md#repairs) are tested in every format on calls that the tests write and damage.

The lists of models were not checked against model cards. `ergo` calls and `hf` (`response_template`) are not
supported, since neither has a text syntax of its own. In the examples, `\\n` is a newline.
"""


def code(text):
    cell = text.replace("\n", "\\n").replace("|", "\\|").strip()
    return f"```` {cell} ````" if "`" in cell else f"`{cell}`"


def page():
    def names(listed):
        return ", ".join(f"`{name}`" for name in listed)

    lines = [
        INTRODUCTION,
        "## Tool calls\n",
        "| Names | Models | Checked against | Example |",
        "| --- | --- | --- | --- |",
    ]
    lines += (
        f"| {names(format.names)} | {format.models} | {format.checked} | {code(format.examples[0])} |"
        for format in CATALOGUE.tool_formats
    )
    lines += [
        "\n## Reasoning\n",
        "A format has its own reasoning markers, `<think>` unless it says otherwise. `--reasoning-parser` replaces them.\n",
    ]
    lines += ["| Names | Markers |", "| --- | --- |"]
    for format in (format for format in CATALOGUE.formats if format.reasoning_names):
        markers = " or ".join(code(f"{pair.open[0].strip()}…{pair.close[0].strip()}") for pair in format.reasoning)
        lines.append(
            f"| {names(format.reasoning_names)} | {markers or 'None: reasoning stays in the content, and no opener is put back'} |"
        )
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    print(page(), end="")
