import shutil
from pathlib import Path

from vqspeech import Codebook
from vqspeech.core.model_file import export_model

FROZEN = Path(__file__).parents[1] / "formats"


def test_codebook_is_exported_by_name_by_path_or_from_a_file_that_embeds_it(run_cli):
    classic_path = FROZEN / "v1" / "classic.vqb"
    for source, codebook in [
        ("narrowband-1", "narrowband-1"),
        (classic_path, classic_path),
        (FROZEN / "v2" / "embedded.vqs", classic_path),
    ]:
        assert run_cli("export --force -o model.vqm", source).log == ""
        assert Path("model.vqm").read_bytes() == export_model(Codebook.load(codebook))


def test_export_names_a_missing_codebook_and_never_replaces_one(run_cli):
    assert "does not embed" in run_cli("export -o a.vqm", FROZEN / "v1" / "classic.vqs").error
    shutil.copy(FROZEN / "v1" / "classic.vqb", "own.vqb")
    assert "is a codebook" in run_cli("export default --force -o own.vqb").error
    assert not Path("a.vqm").exists()
