"""A folder is replaced only if it is an unchanged output."""

import pytest

from aerodet.errors import AerodetError
from aerodet.output_folders import check_folder, writing_folder
from tests.miniatures import write


def fill(folder, files, overwrite=False):
    with writing_folder(folder, overwrite=overwrite) as partial:
        for name, text in files.items():
            write(partial / name, text)


def contents(folder):
    files = (path for path in folder.rglob("[!.]*") if path.is_file())
    return {path.relative_to(folder).as_posix(): path.read_text() for path in files}


def test_an_unchanged_output_is_replaced_whole(tmp_path):
    fill(tmp_path, {"labels/a.txt": "1", "b.txt": "2"})
    fill(tmp_path, {"c.txt": "3"})
    assert contents(tmp_path) == {"c.txt": "3"}
    assert not (tmp_path / "labels").exists()


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda folder: write(folder / "a.txt", "9"), "a.txt: was changed"),
        (lambda folder: (folder / "a.txt").unlink(), "a.txt: was deleted"),
        (lambda folder: write(folder / "export.json", "[]"), "export.json: is not aerodet's"),
    ],
)
def test_corrections_stay(tmp_path, edit, cause):
    fill(tmp_path, {"a.txt": "1", "b.txt": "2"})
    edit(tmp_path)
    before = contents(tmp_path)
    with pytest.raises(AerodetError, match=cause):
        fill(tmp_path, {"a.txt": "3"})
    assert contents(tmp_path) == before


def test_overwriting_spares_other_files_and_the_last_copy_of_an_image(tmp_path):
    original, out = write(tmp_path / "a.png", "pixels"), tmp_path / "out"
    with writing_folder(out) as partial:
        (partial / "a.png").hardlink_to(original)
        write(partial / "a.txt", "1")
    original.unlink()
    with pytest.raises(AerodetError, match=r"a\.png"):
        check_folder(out)
    write(out / "a.txt", "corrected")
    write(out / "notes.txt", "mine")
    fill(out, {"b.txt": "2"}, overwrite=True)
    assert contents(out) == {"a.png": "pixels", "notes.txt": "mine", "b.txt": "2"}


def test_inputs_are_never_replaced(tmp_path):
    label = write(tmp_path / "data/labels/a.txt", "1")
    with pytest.raises(AerodetError, match="holds the input"):
        check_folder(tmp_path / "data", [label], overwrite=True)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/labels").symlink_to(label.parent)
    with pytest.raises(AerodetError, match="not a plain folder"):
        fill(tmp_path / "out", {"labels/a.txt": "2"}, overwrite=True)
    assert label.read_text() == "1"


def test_an_edit_during_the_work_stays_and_so_does_the_work(tmp_path):
    fill(tmp_path / "out", {"a.txt": "1"})
    with pytest.raises(AerodetError, match="out_new"), writing_folder(tmp_path / "out") as partial:
        write(partial / "a.txt", "2")
        write(tmp_path / "out/a.txt", "corrected")
    assert contents(tmp_path) == {"out/a.txt": "corrected", "out_new/a.txt": "2"}


def test_a_failure_leaves_the_earlier_output(tmp_path):
    fill(tmp_path, {"a.txt": "1"})
    with pytest.raises(KeyboardInterrupt), writing_folder(tmp_path) as partial:
        write(partial / "a.txt", "2")
        raise KeyboardInterrupt
    assert contents(tmp_path) == {"a.txt": "1"}
