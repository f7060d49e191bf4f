import json
import subprocess
import sys

import lxml.html
import pytest

from tomatodet.apis.datasets.check_dataset import check_dataset
from tomatodet.cli.main import main
from tomatodet.data.load import load_dataset
from tomatodet.data.validation.checks import is_likely_typo, validate_for_training
from tomatodet.utils.errors import TomatodetError


def test_report_lists_each_issue_and_escapes_names(write_files, annotations, make_texture, tmp_path):
    content = {
        f"train/{stem}.jpg": None for stem in ("clean", "outside", "edge", "typo", "unlabelled", "truncated")
    }
    content |= {"train/copy.jpg": make_texture(1), "val/copy2.png": make_texture(1)}
    content |= {
        f"{name}.xml": annotations.make_voc("成熟")
        for name in ("train/copy", "val/copy2", "train/truncated", "train/orphan")
    }
    content |= {
        "train/clean.xml": annotations.make_voc("&lt;b&gt;ripe&lt;/b&gt;"),
        "train/typo.xml": annotations.make_voc("gren"),
    }
    content |= {
        "train/outside.xml": annotations.make_voc("green", (210, 0, 260, 9)),
        "train/edge.xml": annotations.make_voc("green", (-6, 0, 9, 9)),
    }
    root = write_files(content)
    (root / "train/truncated.jpg").write_bytes((root / "train/truncated.jpg").read_bytes()[:2000])
    result = check_dataset(root, tmp_path / "out")
    assert {(issue.kind, issue.path.stem, issue.is_error) for issue in result.problems} == {
        ("boxes outside the image", "outside", True),
        ("damaged images", "truncated", True),
        ("near-duplicate images across splits", "copy2", True),
        ("boxes that cross the image's edge", "edge", False),
        ("images without annotations", "unlabelled", False),
        ("annotations without an image", "orphan", False),
        ("class names that look like typos", "data", False),
        ("classes without boxes", "data", False),
    }
    page = lxml.html.fromstring(result.page.read_text("utf-8"))
    assert {"<b>ripe</b>", "成熟"} <= set(page.xpath("//td/text()"))
    assert all(source.startswith("data:") for source in page.xpath("//@src | //@href"))
    captions = page.xpath("//*[@class='images']//figcaption/text()")
    assert [caption.split(".")[0] for caption in captions[:3]] == ["train/outside", "val/copy2", "train/edge"]
    with pytest.raises(TomatodetError, match=r"outside\.jpg.*and 1 more"):
        validate_for_training(load_dataset(root))


@pytest.mark.parametrize(
    "pair",
    [
        "ripe/rpie",
        "green/gren",
        "tomato/tomatoes",
        "turning/turnnig",
        "ripe/ripee",
        "fully_ripe/fullyripe",
        "ripe/rype",
    ],
)
def test_typos_are_detected(pair):
    assert is_likely_typo(*pair.split("/"))


@pytest.mark.parametrize(
    "pair",
    [
        "ripe/unripe",
        "mature/immature",
        "stage1/stage2",
        "b_green/l_green",
        "red/ripe",
        "half_ripened/fully_ripened",
        "0/1",
        "成熟/未成熟",
    ],
)
def test_distinct_names_are_not_typos(pair):
    assert not is_likely_typo(*pair.split("/"))


def test_check_exits_non_zero_and_writes_outside_dataset(write_files, monkeypatch, tmp_path):
    monkeypatch.chdir(root := write_files({"a.jpg": None, "a.txt": "0 0.5"}))
    with pytest.raises(SystemExit, match="1 error"):
        main(["data", "check", "."])
    assert (tmp_path / "runs/check/check.html").exists()
    assert len(list(root.iterdir())) == 2


def test_every_command_runs_without_torch(tmp_path):
    commands = [
        "generate --out g --count 4 --width 96 --height 64 --depth",
        "generate --out v --count 3 --width 96 --height 64 --video",
        "convert g --to labelme --out c",
        "split c --ratio 1:1 --out s",
        "augment s --out a",
        "check a",
    ]
    script = (
        "import sys\nfrom tomatodet.cli.main import main\n"
        f"for command in {commands!r}:\n"
        "    try: main(['data', *command.split()])\n"
        "    except SystemExit as exit: assert not exit.code, exit.code\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
    assert not load_dataset(tmp_path / "g").problems
    assert len(list(tmp_path.glob("a/train/*.json"))) == 12
    assert json.loads((tmp_path / "v/true_counts.json").read_text())["fruit"] > 0
    assert (tmp_path / "runs/check/check.html").exists()


def test_check_replaces_only_its_own_page(write_files, tmp_path):
    root = write_files({"a.jpg": None, "a.txt": ""})
    pages = [check_dataset(root, tmp_path / "out" / name).page for name in ("a.html", "b.html", "a.html")]
    assert all(page.exists() for page in pages)
    with pytest.raises(TomatodetError, match="overwrite"):
        check_dataset(root, write_files({"check.html": "the user's own"}, "notes"))
