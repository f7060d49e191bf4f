import json
from pathlib import Path

import pytest

from tomatodet import TomatodetError
from tomatodet.utils.output_directory import MANIFEST_NAME, atomic_directory, open_output_directory


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_files(directory, names, text="user"):
    for name in names:
        Path(directory, name).parent.mkdir(parents=True, exist_ok=True)
        Path(directory, name).write_text(text)


def run_command(command, outputs, written, text="run", **options):
    with open_output_directory("out", command, outputs, **options) as directory:
        write_files(directory, written, text)


def read_files():
    paths = (path for path in Path("out").rglob("*") if path.is_file() and path.name != MANIFEST_NAME)
    return {path.relative_to("out").as_posix(): path.read_text() for path in paths}


def test_rerun_replaces_only_the_files_of_its_own_command():
    run_command("test", ["a", "plots"], ["a", "plots/b", "plots/deep/c"])
    run_command("count", ["d"], ["d"])
    write_files("out", ["notes"])
    run_command("test", ["plots"], ["plots/b"], "rerun")
    assert read_files() == {"plots/b": "rerun", "d": "run", "notes": "user"}
    assert not Path("out/plots/deep").exists()


@pytest.mark.parametrize("output", ["fruit.csv", "plots", "other", "link", "linked/a"])
def test_files_of_users_and_other_commands_are_refused(output):
    run_command("count", ["plots"], ["plots/a"])
    run_command("predict", ["other"], ["other"])
    write_files("out", ["fruit.csv", "plots/b"])
    write_files("elsewhere", ["a"])
    Path("out/link").symlink_to("missing")
    Path("out/linked").symlink_to("../elsewhere")
    expected = read_files()
    with pytest.raises(TomatodetError, match="would overwrite"):
        run_command("count", [output], [output])
    assert read_files() == expected


def test_previous_output_that_is_an_input_is_kept():
    run_command("predict", ["a", "b"], ["a", "b"])
    with pytest.raises(TomatodetError, match="would overwrite"):
        run_command("predict", ["a"], ["a"], inputs=["out/a"])
    run_command("predict", ["c"], ["c"], inputs=["out/a"])
    assert set(read_files()) == {"a", "c"}


def test_failed_run_restores_previous_outputs_and_leaves_no_directory():
    run_command("count", ["a"], ["a"])
    for out in ("out", "new/nested", None):
        with pytest.raises(KeyboardInterrupt), open_output_directory(out, "count", ["a"]) as directory:
            (directory / "a").touch()
            raise KeyboardInterrupt
    assert read_files() == {"a": "run"} and list(Path().iterdir()) == [Path("out")]


def test_resume_keeps_previous_and_replaceable_outputs():
    write_files("out", ["runs/0"], "old")
    run_command("compare", ["runs"], ["runs/1"], resume=True, replaceable=["runs"])
    run_command("compare", ["runs"], ["runs/2"], resume=True)
    assert set(read_files()) == {"runs/0", "runs/1", "runs/2"}


def test_lock_refuses_a_second_run_and_default_directories_differ():
    with open_output_directory(None, "count") as first, open_output_directory(None, "count") as second:
        assert (first, second) == (Path("runs/count"), Path("runs/count-2"))
        with pytest.raises(TomatodetError, match="another run"), open_output_directory(first, "predict"):
            pass


def test_list_manifest_is_read_and_cannot_name_outside_files():
    write_files(".", ["outside", "elsewhere/a", "out/a"])
    Path("out/linked").symlink_to("../elsewhere")
    Path("out", MANIFEST_NAME).write_text(
        json.dumps(["a", "../outside", str(Path("outside").resolve()), "linked/a", "."])
    )
    run_command("predict", ["b"], ["b"])
    assert not Path("out/a").exists() and Path("outside").exists() and Path("elsewhere/a").exists()


def test_new_dataset_directory_is_atomic_and_outside_the_data_root():
    with pytest.raises(TomatodetError, match="is inside"):
        run_command("convert", [], [], data_root=Path())
    with (
        pytest.raises(OSError),
        open_output_directory("out", "convert") as directory,
        atomic_directory(directory) as staging,
    ):
        write_files(staging, ["a"])
        raise OSError
    assert not Path("out").exists()
    with open_output_directory("out", "convert") as directory, atomic_directory(directory) as staging:
        write_files(staging, ["a"])
    assert list(Path("out").iterdir()) == [Path("out/a")]
    with pytest.raises(TomatodetError, match="already exists"), atomic_directory(Path("out")):
        pass
