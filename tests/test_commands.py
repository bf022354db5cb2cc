"""The command line follows from the declarations, and names the cause of a mistake."""

import inspect
import shutil

import pandas as pd
import pytest
from helpers import ROOT, python

import proteinkappa as pk
from proteinkappa.base.messages import log
from proteinkappa.cli.commands import COMMANDS
from proteinkappa.cli.main import main
from proteinkappa.cli.parser import format_flag
from proteinkappa.options.declarations import get_declared_options

RUNS = ROOT / "tests/fixtures/format-1/runs"


@pytest.mark.parametrize("name", COMMANDS)
def test_help_lists_every_option_with_its_choices(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    text = " ".join(capsys.readouterr().out.split())
    for option_name, option in get_declared_options(COMMANDS[name].options).items():
        assert option.python_only or format_flag(option_name) in text.replace(",", " ").split()
        assert option.python_only or all(choice in text for choice in option.choices if choice)
    expected = {"train": ["(default: 0.1)", "--no-group"], "predict": ["(default: submission.csv)"]}
    assert all(part in text for part in expected.get(name, []))


@pytest.mark.parametrize(
    ("arguments", "flag"),
    [
        ("train data --out run --fold=3", "--folds"),
        ("train data --valid_share 0.2 --out run", "--valid-share"),
        ("predict run data --skip-unreadible", "--skip-unreadable"),
        ("audit data --no-groups", "--no-group"),
    ],
)
def test_a_mistyped_flag_gets_the_nearest_spelling(arguments, flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert f"Did you mean '{flag}'?" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("evaluate run data --image-kind other", "--image-kind applies only to audit, train.\n"),
        ("train data --out run --device cpu", "recalibrate. Did you mean '--devices'?"),
        ("audit data --out run", " train,"),
    ],
)
def test_a_flag_of_other_commands_names_them(arguments, expected, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert expected in capsys.readouterr().err


def test_the_signature_of_train_marks_only_recipe_defaults():
    parameters = inspect.signature(pk.train).parameters
    assert (repr(parameters["size"].default), parameters["image_kind"].default) == ("<from recipe>", None)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("blend first typo --out new", "no run at typo: the path does not exist"),
        ("blend first second/predictor --out new", "it is a saved predictor"),
        ("blend first test_images --out new", "it has no summary.json"),
        ("blend first second --out new --weights 1,nan", "one positive number"),
        ("blend first second --out new --rule blendd", "Did you mean 'blended'?"),
        ("compare first", "at least two runs"),
        ("predict typo test_images", "the path does not exist"),
        ("predict first test_images --tta flip", "Did you mean 'flips'?"),
        ("predict first test_images --bs 0", "`bs` must be at least 1"),
    ],
)
def test_a_mistake_is_named(tmp_path, monkeypatch, cli, arguments, cause):
    monkeypatch.chdir(shutil.copytree(RUNS, tmp_path / "runs"))
    status, _, errors = cli(*arguments.split())
    assert (status, cause in errors) == (1, True), errors


def test_escape_codes_in_ids_and_labels_do_not_reach_the_terminal(own_cells, cli):
    table = pd.read_csv(own_cells / "train.csv")
    table.loc[0, "Target"], table.loc[1, "Id"] = "a\x1b[2Jb", "x\x1b]0;title\x07\x9by"
    table.to_csv(own_cells / "train.csv", index=False)
    for arguments in (["audit", own_cells], ["train", own_cells, "--out", own_cells.parent / "run"]):
        text = "".join(cli(*arguments)[1:])
        assert "x\\x1b]0;title\\x07" in text
        assert not set(text) & set("\x1b\x07\x9b")


def test_escape_codes_do_not_reach_python_messages(caplog):
    log.warning("Class %s", "a\x1b[2J")
    assert caplog.messages == ["Class a\\x1b[2J"] == [str(pk.InputError("Class a\x1b[2J"))]


def test_reading_and_comparing_runs_imports_no_torch():
    code = """
import sys, proteinkappa as pk
run = pk.Run(sys.argv[1])
print(run.summary["rows"], run.score.value, repr(run), pk.compare_runs(run, sys.argv[2]), "torch" in sys.modules)
"""
    output = python(code, RUNS / "first", RUNS / "second").split()
    assert (output[0], float(output[1]), output[-1]) == ("37", pk.Run(RUNS / "first").score.value, "False")
