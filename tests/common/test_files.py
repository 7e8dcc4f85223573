import errno
import pickle

import pytest

from sweepfit.common.errors import InputError, WriteError
from sweepfit.common.files import read_text, replacing, write_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("text", ["", "a", "é\r\n模型\rx\n"])
def test_text_with_a_byte_order_mark(tmp_path, text, encoding):
    (path := tmp_path / "file").write_bytes(f"\ufeff{text}".encode(encoding))
    assert read_text(path, 1) == text.replace("\r\n", "\n").replace("\r", "\n")


def test_another_encoding_is_refused(tmp_path):
    (path := tmp_path / "file").write_bytes("café au lait".encode("cp1252"))
    with pytest.raises(InputError, match="Save it as UTF-8"):
        read_text(path, 1)


def test_two_writers_of_one_file_do_not_mix(tmp_path):
    path = tmp_path / "out"
    with replacing(path) as draft:
        draft.write_text("slow")
        write_text(path, "quick")
        assert path.read_text() == "quick"
    assert path.read_text() == "slow"
    assert list(tmp_path.iterdir()) == [path]


def test_a_written_file_has_the_usual_permissions(tmp_path):
    (tmp_path / "usual").write_text("")
    write_text(tmp_path / "ours", "")
    assert (tmp_path / "ours").stat().st_mode == (tmp_path / "usual").stat().st_mode


def test_a_failed_write_names_its_path_and_keeps_what_was_there(tmp_path):
    write_text(path := tmp_path / "out", "old")
    with pytest.raises(WriteError) as full, replacing(path):
        raise OSError(errno.ENOSPC, "full")
    assert (full.value.path, full.value.exit_status, path.read_text()) == (path, 1, "old")
    with pytest.raises(WriteError) as misplaced:
        write_text(path / "below", "")
    assert isinstance(misplaced.value, InputError) and misplaced.value.exit_status == 2
    assert pickle.loads(pickle.dumps(full.value)).path == path
