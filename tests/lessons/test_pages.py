"""The pages are their notebooks, and use no term or symbol before its definition."""

import re

import lmcredit
import tabular

SHAPE = [
    "The idea",
    "By hand: three states",
    "The same on three tokens",
    "Experiment",
    "What it shows",
    "The misconception",
    "Exercises",
]


def test_each_page_is_its_notebook(pages):
    """What the cells print is compared where they are run, in test_lessons.py."""
    for lesson in pages.LESSONS:
        page = (pages.PAGES / pages.page_name(lesson)).read_text(encoding="utf-8")
        without_output = re.sub(r"```text\n.*?```\n\n", "", page, flags=re.DOTALL)
        assert without_output == pages.page(lesson, {}), "run examples/lessons/make_pages.py"
    assert (pages.PAGES / "glossary.md").read_text(encoding="utf-8") == pages.glossary()


def test_each_lesson_has_the_same_shape_and_is_listed(pages):
    contents = (pages.PAGES / "README.md").read_text(encoding="utf-8")
    assert len(pages.LESSONS) == len(list(pages.PAGES.glob("[0-9]*.md"))) > 0
    for number, lesson in enumerate(pages.LESSONS, 1):
        headings = re.findall(r"^## (Experiment|.*)", pages.prose(lesson), re.MULTILINE)
        assert headings == SHAPE, lesson.name
        assert re.fullmatch(rf"{number}\. .*\?", pages.title(lesson))
        assert f"[{pages.title(lesson)}]({pages.page_name(lesson)})" in contents


def test_no_term_or_symbol_comes_before_its_definition(pages):
    text = "\n\n".join(map(pages.prose, pages.LESSONS))
    paragraphs = [" ".join(part.split()) for part in text.split("\n\n") if not part.startswith("#")]
    early = {}
    for term in pages.terms(text):
        use = re.compile(rf"(?<![\w-]){re.escape(term)}s?(?![\w-])", re.IGNORECASE)
        first = next(filter(use.search, paragraphs))
        if term not in pages.terms(first):
            early[term] = first
    for symbol in set(re.findall(r"[α-ωΣÂ←]", text)):
        first = next(paragraph for paragraph in paragraphs if symbol in paragraph)
        if not pages.terms(first):
            early[symbol] = first
    assert not early


def test_formulas_are_set_apart(pages):
    """Without a blank line before it, Markdown runs an indented block into the paragraph."""
    for lesson in pages.LESSONS:
        assert not re.findall(r"^\S.*\n {4}.*", pages.prose(lesson), re.MULTILINE), lesson.name


def test_the_course_names_real_functions(pages):
    text = "".join(page.read_text(encoding="utf-8") for page in pages.PAGES.glob("*.md"))
    names = set(re.findall(r"\b(lc|tb)\.(\w+)", text))
    assert len(names) > 30
    packages = {"lc": lmcredit, "tb": tabular}
    assert [name for short, name in names if name not in packages[short].__all__] == []
