import doctest
from pathlib import Path


def test_theory_examples_pass_doctest():
    page = (Path(__file__).parents[2] / "docs" / "theory.md").read_text("utf-8")
    # A closing fence would count as expected output.
    examples = doctest.DocTestParser().get_doctest(page.replace("```", ""), {}, "theory", None, 0)
    result = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE).run(examples)
    assert result.attempted
    assert not result.failed
