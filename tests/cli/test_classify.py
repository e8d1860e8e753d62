import json
from pathlib import Path

import numpy as np
import pytest
import soundfile

CODEBOOK_OPTIONS = "--codebook reader.vqb --codebook cards.vqb"


@pytest.mark.slow
def test_classify_labels_by_codebook_stem_and_reports_silent_file(run_cli, sample):
    for name in ("reader", "cards"):
        run_cli(f"train -o {name}.vqb --config speaker", sample / name)
    rows = json.loads(
        run_cli(f"classify {CODEBOOK_OPTIONS} --json - memo.wav", sample / "cards").stdout
    )
    assert [row["label"] for row in rows] == ["reader"] + ["cards"] * 5
    assert list(rows[0]["scores"]) == ["reader", "cards"]

    soundfile.write("silent.wav", np.zeros(800), 8000)
    result = run_cli(f"classify {CODEBOOK_OPTIONS} --json rows.json --quiet silent.wav memo.wav")
    assert "silent.wav: it is silent" in result.error
    assert result.stdout.splitlines()[1].split()[:2] == ["memo.wav", "reader"]
    assert [row["label"] for row in json.loads(Path("rows.json").read_text())] == [None, "reader"]
    assert (
        "already exists" in run_cli(f"classify {CODEBOOK_OPTIONS} --json rows.json memo.wav").error
    )
