"""The HTML report: one self-contained page, with its templates, style sheet and scripts."""

from vqspeech.evaluation.page.rendering import render_html

__all__ = ["render_html"]
