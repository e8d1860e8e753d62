import os

import pytest

from vqspeech.codebook import CODEBOOK_MAGIC, resolve_codebook
from vqspeech.codebook.backup import list_backup_paths, save_with_backup
from vqspeech.errors import VQSpeechError

pytestmark = pytest.mark.filterwarnings("ignore:the earlier")


def save_mock_codebook(path, body):
    """Save a mock codebook, whose identity is the same for every `body`."""
    save_with_backup(
        path, CODEBOOK_MAGIC + body, force=True, compute_identity=lambda data: bytes(16)
    )


def test_replaced_codebook_is_backed_up_under_its_identity(tmp_path):
    path, bundled = tmp_path / "own.vqb", resolve_codebook("speech-1")
    bundled.save(path)
    bundled.save(path, force=True)
    assert os.listdir(tmp_path) == ["own.vqb"]

    newer = CODEBOOK_MAGIC + b"\xff of a later format"
    path.write_bytes(newer)
    with pytest.raises(VQSpeechError, match="force=True"):
        bundled.save(path)
    with pytest.warns(UserWarning, match="is kept as"):
        bundled.save(path, force=True)
    assert [backup_path.read_bytes() for backup_path in list_backup_paths(path)] == [newer]

    save_with_backup(path, newer, force=True, compute_identity=lambda data: bundled.identity)
    backup_path = tmp_path / f"own.{bundled.identity.hex()[:8]}.vqb"
    assert backup_path.read_bytes() == bundled.to_bytes()


def test_each_distinct_codebook_is_backed_up_once(tmp_path):
    path = tmp_path / "own[1].vqb"
    for body in (b"a", b"b", b"a", b"c"):
        save_mock_codebook(path, body)
    assert sorted(backup_path.read_bytes()[-1:] for backup_path in list_backup_paths(path)) == [
        b"a",
        b"b",
    ]
    assert list_backup_paths(tmp_path / "other.vqb") == []


def test_backup_follows_symlink_and_preserves_permissions(tmp_path):
    real, link = tmp_path / "real.vqb", tmp_path / "link.vqb"
    save_mock_codebook(real, b"a")
    real.chmod(0o600)
    link.symlink_to(real)
    save_mock_codebook(link, b"b")
    (backup_path,) = list_backup_paths(link)
    assert (backup_path.name, backup_path.stat().st_mode & 0o777) == ("real.00000000.vqb", 0o600)
