import csv

from tomatodet.utils.tables import format_latex_table, format_markdown_table, write_csv


def test_csv_escapes_formulas_and_keeps_numbers(tmp_path):
    write_csv(tmp_path / "t.csv", ["=name", "gain"], [[" @SUM(A1)", -0.5], ["青, 红", 2]])
    rows = list(csv.reader((tmp_path / "t.csv").read_text("utf-8-sig").splitlines()))
    assert rows == [["'=name", "gain"], ["' @SUM(A1)", "-0.5"], ["青, 红", "2"]]


def test_markdown_cells_are_escaped():
    body = format_markdown_table(["a"], [["<b>|[x](y)\n_z_ fully_ripe"]]).splitlines()[2:]
    assert body == [r"| \<b\>\|\[x\](y) \_z\_ fully_ripe |"]


def test_latex_cells_are_escaped():
    row = format_latex_table(["a", "b"], [[r"\input{x}_1 & 5%", "1 ± 2"]]).splitlines()[4]
    assert row == r"\textbackslash{}input\{x\}\_1 \& 5\% & 1 $\pm$ 2 \\"
