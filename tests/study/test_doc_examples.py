"""The examples in the docs. `pytest --basetemp=DIRECTORY` keeps the tutorial's plots there."""

import re
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

from vqspeech import study

DOCS_DIRECTORY = Path(__file__).parents[2] / "docs"


@pytest.mark.parametrize("name", ["tutorial", "study"])
@pytest.mark.slow
def test_doc_examples_produce_the_documented_output_and_plots(name, tmp_path, monkeypatch, capsys):
    page = (DOCS_DIRECTORY / f"{name}.md").read_text("utf-8")
    code, expected_output = (
        "".join(re.findall(rf"```{kind}\n(.*?)```", page, re.DOTALL)) for kind in ("python", "text")
    )
    (tmp_path / "corpora").symlink_to(DOCS_DIRECTORY.parent / "corpora")
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    exec(code, {})
    plt.close("all")
    assert capsys.readouterr().out == expected_output
    image_paths = [DOCS_DIRECTORY / link for link in re.findall(r"\((images/.*?)\)", page)]
    assert {path.name for path in image_paths} == {path.name for path in tmp_path.glob("*.png")}
    assert all(path.exists() for path in image_paths)


def test_every_export_is_documented():
    page = (DOCS_DIRECTORY / "study.md").read_text("utf-8")
    assert [name for name in study.__all__ if not re.search(rf"\b{name}\b", page)] == []
