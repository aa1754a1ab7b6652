"""Run the lessons, and write their pages and pictures into docs/.

python examples/lessons/make_pages.py          # every lesson
python examples/lessons/make_pages.py 03 04    # only these
"""

import contextlib
import io
import re
import sys
from pathlib import Path
from typing import Any

import jupytext
from matplotlib import pyplot

HERE = Path(__file__).resolve().parent
PAGES, IMAGES = HERE.parents[1] / "docs/course", HERE.parents[1] / "docs/images"
LESSONS = sorted(HERE.glob("[0-9][0-9]_*.py"))


def cells(lesson: Path) -> list[Any]:
    return jupytext.read(lesson, fmt="py:percent").cells


def tagged(cell: Any, tag: str) -> bool:
    return tag in cell.metadata.get("tags", [])


def page_name(lesson: Path) -> str:
    return f"{lesson.stem.replace('_', '-')}.md"


def title(lesson: Path) -> str:
    return cells(lesson)[0].source.splitlines()[0].removeprefix("# ")


def terms(text: str) -> list[str]:
    """What the text defines. A lesson sets a term in bold there, and nothing else."""
    return [" ".join(term.split()) for term in re.findall(r"\*\*([^*]+)\*\*", text)]


def prose(lesson: Path) -> str:
    return "\n\n".join(cell.source for cell in cells(lesson) if cell.cell_type == "markdown")


def run(lesson: Path, seed: int = 0) -> tuple[dict[str, Any], dict[int, str]]:
    """The lesson's variables, and what each cell printed. Pictures go to the working directory."""
    variables: dict[str, Any] = {"__name__": "__main__"}
    printed = {}
    for number, cell in enumerate(cells(lesson)):
        if cell.cell_type == "code":
            with contextlib.redirect_stdout(io.StringIO()) as output:
                exec(compile(cell.source, f"<{lesson.name}, cell {number}>", "exec"), variables)
            printed[number] = output.getvalue().rstrip()
            variables["SEED"] = seed
    pyplot.close("all")
    return variables, printed


def page(lesson: Path, printed: dict[int, str]) -> str:
    """The notebook as Markdown. A cell tagged "figure" shows as its picture alone."""
    source = f"../../examples/lessons/{lesson.name}"
    parts = [
        f"<!-- Made from {lesson.name} by make_pages.py. Edit the notebook, not this page. -->"
    ]
    for number, cell in enumerate(cells(lesson)):
        if cell.cell_type == "markdown":
            parts.append(cell.source)
        elif tagged(cell, "figure"):
            caption = cell.source.splitlines()[0].removeprefix("# ")
            (picture,) = re.findall(r'savefig\("(.+?)"', cell.source)
            parts.append(f"![{caption}](../images/{picture})")
        else:
            # Not "python": the docs' test runs those blocks, and the lessons have their own tests.
            parts.append(f"```py\n{cell.source}\n```")
            if printed.get(number) and not tagged(cell, "exercise"):
                parts.append(f"```text\n{printed[number]}\n```")
    links = [f"[The notebook]({source})", "[All lessons](README.md)", "[Glossary](glossary.md)"]
    for following in LESSONS[LESSONS.index(lesson) + 1 :][:1]:
        links.append(f"[Next: {title(following)}]({page_name(following)})")
    return "\n\n".join([*parts, " · ".join(links)]) + "\n"


def glossary() -> str:
    homes = {term.lower(): (term, lesson) for lesson in LESSONS for term in terms(prose(lesson))}
    rows = [
        f"| {term} | [{title(lesson)}]({page_name(lesson)}) |"
        for _, (term, lesson) in sorted(homes.items())
    ]
    head = ["<!-- Made by make_pages.py. -->", "", "# Glossary", "", "| Term | Defined in |"]
    return "\n".join([*head, "|---|---|", *rows]) + "\n"


def main(numbers: list[str]) -> None:
    pyplot.switch_backend("Agg")
    for lesson in LESSONS:
        if not numbers or int(lesson.name[:2]) in map(int, numbers):
            with contextlib.chdir(IMAGES):
                _, printed = run(lesson)
            (PAGES / page_name(lesson)).write_text(page(lesson, printed), encoding="utf-8")
    (PAGES / "glossary.md").write_text(glossary(), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1:])
