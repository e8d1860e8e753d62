from .comparison import compare as compare
from .corpus_report import report as report
